// "bulk_copy": (target, source) copies bytes between two contiguous vectors, of any dtypes and of
// the same size in bytes. It stores past the caches, which saves reading the target first: twice as
// fast for data that will not be used soon, such as a model's weights as they load.
#include <cstring>

#include "cpu/library.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tinyflux::cpu {
namespace {

constexpr int64_t kLine = 64, kPage = 4096;
constexpr int64_t kBlock = 4 * kPage;

// `to` is aligned to a cache line. Going through several pages at once keeps more reads in flight.
void stream_block(char* to, const char* from) {
#ifdef __SSE2__
  for (int64_t line = 0; line < kPage; line += kLine) {
    for (int64_t at = line; at < kBlock; at += kPage) {
      __builtin_prefetch(from + at + 4 * kLine);
      auto* source = reinterpret_cast<const __m128i*>(from + at);
      auto* target = reinterpret_cast<__m128i*>(to + at);
      for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
#else
  std::memcpy(to, from, kBlock);
#endif
}

void stream(char* to, const char* from, int64_t bytes) {
  int64_t at = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine, bytes);
  std::memcpy(to, from, at);
  for (; at + kBlock <= bytes; at += kBlock) stream_block(to + at, from + at);
  std::memcpy(to + at, from + at, bytes - at);
#ifdef __SSE2__
  _mm_sfence();
#endif
}

class BulkCopy final : public Plan {
 public:
  BulkCopy(int64_t bytes, int threads)
      : bytes_(bytes), blocks_(ceil_div(bytes, kBlock), kBlock / sizeof(float), threads) {}

  void run(const Launch& launch) const override {
    blocks_.run([&](int64_t begin, int64_t end, int) {
      int64_t start = begin * kBlock;
      stream(launch.get<char>(0) + start, launch.get<char>(1) + start,
             std::min(end * kBlock, bytes_) - start);
    });
  }

 private:
  int64_t bytes_;
  Partition blocks_;
};

// The size of a contiguous vector, or -1 for anything else.
int64_t bytes_of(const Operand& x) {
  return x.shape.size() == 1 && x.strides[0] == 1 ? x.shape[0] * itemsize(x.dtype) : -1;
}

PlanPtr prepare_bulk_copy(const Request& request) {
  int64_t bytes = bytes_of(request[0]);
  if (bytes < 0 || bytes != bytes_of(request[1])) return nullptr;
  return std::make_unique<BulkCopy>(bytes, request.threads);
}

const Register bulk_copy("bulk_copy", prepare_bulk_copy);

}  // namespace
}  // namespace tinyflux::cpu
