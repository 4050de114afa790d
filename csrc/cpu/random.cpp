// Fills an array with random numbers.
//
//   random  out, state, a, b
//
// `out` is dense and is filled in memory order. `state` is two adjacent int64, the seed and the
// draw's number, and is only read. Element i comes from word i of core/philox.h's blocks, where the
// words are 32 or 64 bits wide as below. No multiplication is fused with an addition.
//
// The `distribution` attribute, with the immediates a and b:
//   0 uniform    float32: u = (word32 >> 8) / 2^24. float64: u = (word64 >> 11) / 2^53.
//                Gives a + (b - a) u in that dtype, or a where this rounds to b.
//   1 normal     a + b z in float64, then rounded, with z from `philox::normals`.
//   2 integer    int64: a + the high half of word64 (b - a), for integers a and b. They wrap
//                around, so that b = a stands for a range of 2^64.
//   3 bernoulli  bool: whether word32 >> 1 is below a 2^31, rounded.
#include "cpu/random.h"

#include "core/philox.h"
#include "cpu/math.h"
#include "cpu/sweep.h"

namespace tinyflux::cpu {
namespace random {
namespace {

enum { kOut, kState, kA, kB };
enum class Distribution { Uniform, Normal, Integer, Bernoulli };

struct Arithmetic {
  using Bits = Vec<philox::Word>;
  using Real = Vec<double>;

  TINYFLUX_INLINE static Bits widening(Bits a, uint32_t b) {
#if defined(__AVX512F__)
    return (Bits)_mm512_maskz_mul_epu32(-1, (__m512i)a, _mm512_set1_epi64(b));
#elif defined(__AVX2__)
    return (Bits)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
#elif defined(__SSE2__)
    return (Bits)_mm_mul_epu32((__m128i)a, _mm_set1_epi64x(b));
#else
    return (a & 0xFFFFFFFF) * b;
#endif
  }

  // The empty assembly hides from the compiler that this is a product.
  template <class V>
  TINYFLUX_INLINE static V product(V a, V b) {
    V result = a * b;
#if defined(__x86_64__)
    asm("" : "+v"(result));
#elif defined(__aarch64__)
    asm("" : "+w"(result));
#else
    asm("" : "+m"(result));
#endif
    return result;
  }

  TINYFLUX_INLINE static Real sqrt(Real a) { return cpu::sqrt(a); }
  TINYFLUX_INLINE static Real real(Bits a) { return (Real)a; }
  TINYFLUX_INLINE static Bits bits(Real a) { return (Bits)a; }
};
using Bits = Arithmetic::Bits;
using Real = Arithmetic::Real;

// Work is done a batch of blocks at a time: first their words, then what becomes of those.
constexpr int64_t kBlocks = 128;

template <class Word, class V, int... I>
TINYFLUX_INLINE void interleave(Word* to, philox::Pair<V> pair, std::integer_sequence<int, I...>) {
  constexpr int lanes = sizeof...(I);
  V both[] = {shuffle<(I / 2 + I % 2 * lanes)...>(pair.first, pair.second),
              shuffle<(I / 2 + I % 2 * lanes + lanes / 2)...>(pair.first, pair.second)};
  std::memcpy(to, both, sizeof both);
}

// `Word` is the type that a block is cut into; doubles are normal numbers.
template <class Word>
void generate(const philox::Word* state, int64_t first_block, int64_t count, Word* words) {
  constexpr int lanes = kLanes<double>, step = lanes * 16 / sizeof(Word);
  constexpr auto indices = std::make_integer_sequence<int, lanes>();
  const philox::Word seed = state[0], draw = state[1];
  Bits number = iota<philox::Word>() + first_block;
  // One block is a long chain of dependent steps. Two short loops overlap more of them than one.
  philox::Pair<Bits> blocks[kBlocks / lanes];
  for (int64_t i = 0; i * step < count; ++i, number += lanes) {
    blocks[i] = philox::block<Arithmetic>(seed, draw, number);
  }
  for (int64_t i = 0; i * step < count; ++i) {
    if constexpr (std::is_same_v<Word, double>) {
      interleave(words + i * step, philox::normals<Arithmetic>(blocks[i]), indices);
    } else {
      interleave(words + i * step, blocks[i], indices);
    }
  }
}

// `Convert` is called as `convert(words, count, out, launch)`.
template <class Word, class T, auto convert>
class Random : public Plan {
 public:
  explicit Random(const Request& request)
      : size_(request[kOut].size()),
        partition_(ceil_div(size_, kBatch), kBlocks * 16, request.threads) {}

  void run(const Launch& launch) const override {
    partition_.run([&](int64_t begin, int64_t end, int) {
      alignas(64) Word words[kBatch];
      for (int64_t batch = begin; batch < end; ++batch) {
        const int64_t count = std::min(kBatch, size_ - batch * kBatch);
        generate(launch.get<philox::Word>(kState), batch * kBlocks, count, words);
        convert(words, count, launch.get<T>(kOut) + batch * kBatch, launch);
      }
    });
  }

 private:
  static constexpr int64_t kBatch = kBlocks * 16 / sizeof(Word);
  int64_t size_;
  Partition partition_;
};

template <class Word, class T>
void uniform(const Word* words, int64_t count, T* out, const Launch& launch) {
  constexpr int digits = std::numeric_limits<T>::digits;
  const T low = launch.real(kA), high = launch.real(kB);
  sweep<T>(count, [=](auto at) {
    auto kept = (Mask<Vec<T>>)(load(words + at.offset) >> (8 * sizeof(T) - digits));
    Vec<T> u = __builtin_convertvector(kept, Vec<T>) / T(Word{1} << digits);
    Vec<T> value = low + Arithmetic::product(u, splat(high - low));
    at.store(out, value == high ? splat(low) : value);
  });
}

template <class T>
void normal(double* z, int64_t count, T* out, const Launch& launch) {
  const Real mean = splat(launch.real(kA)), deviation = splat(launch.real(kB));
  for (int64_t i = 0; i < count; i += kLanes<double>) {
    store(z + i, mean + Arithmetic::product(load(z + i), deviation));
  }
  std::copy_n(z, count, out);
}

void integer(const uint64_t* words, int64_t count, int64_t* out, const Launch& launch) {
  const uint64_t low = *launch.get<int64_t>(kA), range = *launch.get<int64_t>(kB) - low;
  for (int64_t i = 0; i < count; ++i) {
    out[i] = low + (range ? uint64_t(__uint128_t{words[i]} * range >> 64) : words[i]);
  }
}

void bernoulli(const uint32_t* words, int64_t count, bool* out, const Launch& launch) {
  const uint32_t threshold = std::llround(launch.real(kA) * 0x1p31);
  for (int64_t i = 0; i < count; ++i) out[i] = words[i] >> 1 < threshold;
}

template <class Word, class T, auto convert>
PlanPtr plan(const Request& request) {
  return std::make_unique<Random<Word, T, convert>>(request);
}

PlanPtr prepare(const Request& request) {
  if (!request[kOut].is_dense() || !absent_or_flat(request[kState], DType::Int64, 2))
    return nullptr;
  auto is = [&](Distribution distribution, DType dtype) {
    return Distribution(request.integer("distribution")) == distribution &&
           request[kOut].dtype == dtype;
  };
  using enum Distribution;
  if (is(Uniform, DType::Float32)) return plan<uint32_t, float, uniform<uint32_t, float>>(request);
  if (is(Uniform, DType::Float64))
    return plan<uint64_t, double, uniform<uint64_t, double>>(request);
  if (is(Normal, DType::Float32)) return plan<double, float, normal<float>>(request);
  if (is(Normal, DType::Float64)) return plan<double, double, normal<double>>(request);
  if (is(Integer, DType::Int64)) return plan<uint64_t, int64_t, integer>(request);
  if (is(Bernoulli, DType::Bool)) return plan<uint32_t, bool, bernoulli>(request);
  return nullptr;
}

const Register random("random", prepare);

}  // namespace
}  // namespace random

void random_words(const philox::Word* state, int64_t first_block, int64_t count, uint32_t* words) {
  random::generate(state, first_block, count, words);
}

}  // namespace tinyflux::cpu
