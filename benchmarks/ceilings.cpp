// Prints this machine's float32 FLOP/s and its copy bandwidth in bytes/s, on all its cores.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "cpu/simd.h"

using tinyflux::cpu::kLanes;
using V = tinyflux::cpu::Vec<float>;

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 7; ++attempt) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int t = 0; t < threads; ++t) pool.emplace_back(work, t);
    for (std::thread& thread : pool) thread.join();
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  constexpr int kChains = 12, kSteps = 20'000'000;
  static volatile float seed = 0.5f;
  double flop_seconds = best_seconds(threads, [](int) {
    V sums[kChains], factor = V{} + seed;
    for (V& sum : sums) sum = V{} + seed;
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (V& sum : sums) sum = sum * factor + factor;
    }
    for (V& sum : sums) seed = sum[0] / 2;
  });

  constexpr size_t kBytes = 16 << 20;  // about what the larger workloads touch
  std::vector<char> from(kBytes * threads, 1), to(kBytes * threads, 2);
  double copy_seconds = best_seconds(
      threads, [&](int t) { std::memcpy(&to[t * kBytes], &from[t * kBytes], kBytes); });

  std::printf("%g %g\n", 2.0 * kChains * kSteps * kLanes<float> * threads / flop_seconds,
              2.0 * kBytes * threads / copy_seconds);
}
