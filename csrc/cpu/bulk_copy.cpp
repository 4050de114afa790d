// "bulk_copy": (target, source) copies bytes between two contiguous vectors, of any dtypes and of
// the same size in bytes. It stores past the caches, which saves reading the target first: twice as
// fast for data that will not be used soon, such as a model's weights as they load.
#include "cpu/library.h"
#include "cpu/stream.h"

namespace tinyflux::cpu::bulk_copy {
namespace {

constexpr int64_t kBlock = 16 << 10;

class BulkCopy final : public Plan {
 public:
  BulkCopy(int64_t bytes, int threads)
      : bytes_(bytes), blocks_(ceil_div(bytes, kBlock), kBlock / sizeof(float), threads) {}

  void run(const Launch& launch) const override {
    blocks_.run([&](int64_t begin, int64_t end, int) {
      int64_t start = begin * kBlock;
      stream(launch.get<char>(0) + start, launch.get<char>(1) + start,
             std::min(end * kBlock, bytes_) - start);
      end_streaming();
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
}  // namespace tinyflux::cpu::bulk_copy
