// The turn of rotary embeddings. `map` can do it too, but is slow at rows as short as these.
//
//   rotate  out, x, cosine, sine
//
// All are (N, H, T, 2, P), of one dtype, with stride 1 along P and any other strides. With x's two
// halves exchanged as `partner`, out = x cosine + partner sine.
#include "cpu/sweep.h"

namespace tinyflux::cpu::rotate {
namespace {

enum { kOut, kX, kCosine, kSine, kOperands };

template <class T>
class Rotate final : public Plan {
 public:
  explicit Rotate(const Request& request) : pairs_(request[kOut].shape[4]) {
    // The rows are visited as they lie in `out`.
    int at = 0;
    for (int64_t axis : request[kOut].order()) {
      if (axis > 2) continue;
      sizes_[at] = request[kOut].shape[axis];
      for (int i = 0; i < kOperands; ++i) strides_[i][at] = request[i].strides[axis];
      ++at;
    }
    for (int i = 0; i < kOperands; ++i) strides_[i][3] = request[i].strides[3];
    planes_ = Partition(sizes_[0] * sizes_[1], 4 * sizes_[2] * pairs_, request.threads);
  }

  void run(const Launch& launch) const override {
    planes_.run([&](int64_t begin, int64_t end, int) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t outer = plane / sizes_[1], middle = plane % sizes_[1];
        for (int64_t inner = 0; inner < sizes_[2]; ++inner) {
          T* rows[kOperands][2];
          for (int i = 0; i < kOperands; ++i) {
            const int64_t* step = strides_[i];
            rows[i][0] = launch.get<T>(i) + outer * step[0] + middle * step[1] + inner * step[2];
            rows[i][1] = rows[i][0] + step[3];
          }
          sweep<T>(pairs_, [=](auto at) {
            const Vec<T> x[] = {at.load(rows[kX][0]), at.load(rows[kX][1])};
            for (int half : {0, 1}) {
              at.store(rows[kOut][half], x[half] * at.load(rows[kCosine][half]) +
                                             x[1 - half] * at.load(rows[kSine][half]));
            }
          });
        }
      }
    });
  }

 private:
  int64_t pairs_, sizes_[3], strides_[kOperands][4];
  Partition planes_;
};

PlanPtr prepare(const Request& request) {
  for (const Operand& x : request.operands) {
    if (x.dtype != request[kOut].dtype || x.ndim() != 5 || x.strides[4] != 1) return nullptr;
  }
  return plan_for_float<Rotate>(request[kOut].dtype, request);
}

const Register rotate("rotate", prepare);

}  // namespace
}  // namespace tinyflux::cpu::rotate
