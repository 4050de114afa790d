// Random numbers with the same bits as the CPU's: each thread turns one block of Philox into two
// or four of them. It is compiled without fused multiply-adds.
#include "generator.cuh"
#include "threads.cuh"

DEVICE philox::Pair<u64> own_block(const u64* state) {
  return philox::block<Arithmetic>(state[0], state[1], thread_index());
}

// Cuts this thread's block into N words, and stores what `make` turns each into.
template <int N, class S, class Make>
DEVICE void fill(S* out, i64 size, const u64* state, Make make) {
  const i64 first = thread_index() * N;
  if (first >= size) return;
  const philox::Pair<u64> block = own_block(state);
  Pack<S, N> values;
  UNROLL for (int i = 0; i < N; ++i) {
    values[i] = convert<S>(make(N == 4 ? quarter(block, i) : i ? block.second : block.first));
  }
  store(out + first, values, size - first);
}

template <class V>
DEVICE V between(V low, V high, V fraction) {
  const V value = low + fraction * (high - low);
  return value == high ? low : value;
}

KERNEL uniform_float(float* out, i64 size, const u64* state, double low, double high) {
  fill<4>(out, size, state,
          [=](u64 word) { return between<float>(low, high, float(word >> 8) * 0x1p-24f); });
}

KERNEL uniform_double(double* out, i64 size, const u64* state, double low, double high) {
  fill<2>(out, size, state, [=](u64 word) { return between(low, high, (word >> 11) * 0x1p-53); });
}

template <class S>
DEVICE void normal(S* out, i64 size, const u64* state, double mean, double deviation) {
  const i64 first = thread_index() * 2;
  if (first >= size) return;
  const philox::Pair<double> z = philox::normals<Arithmetic>(own_block(state));
  store(out + first, Pack<double, 2>{{mean + z.first * deviation, mean + z.second * deviation}},
        size - first);
}

KERNEL normal_float(float* out, i64 size, const u64* state, double mean, double deviation) {
  normal(out, size, state, mean, deviation);
}

KERNEL normal_double(double* out, i64 size, const u64* state, double mean, double deviation) {
  normal(out, size, state, mean, deviation);
}

KERNEL integer(i64* out, i64 size, const u64* state, u64 low, u64 high) {
  const u64 range = high - low;  // 0 stands for 2^64
  fill<2>(out, size, state,
          [=](u64 word) { return low + (range ? __umul64hi(word, range) : word); });
}

KERNEL bernoulli(Bool* out, i64 size, const u64* state, double probability, double) {
  fill<4>(out, size, state, [=](u64 word) { return succeeds(word, probability); });
}
