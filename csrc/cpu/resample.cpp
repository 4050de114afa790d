// Applies a fixed sparse matrix along one axis: image resizing and, transposed, its gradient.
//
//   resample  y, x
//
//   y[..., o, ...] = sum over starts[o] <= k < starts[o + 1] of
//                    weights[k] * x[..., sources[k], ...]
//
// The arrays are dense, with their axes in the same order in memory.
//
// Attributes: `axis`, `starts`, `sources`, and `weights` as the bits of float64.
#include <bit>

#include "cpu/sweep.h"

namespace tinyflux::cpu::resample {
namespace {

// The stride of an axis of length 1 says nothing of the order, so that is read from the longer one.
const Layout& longer(const Request& request) {
  const int axis = request.integer("axis");
  return request[request[0].shape[axis] > request[1].shape[axis] ? 0 : 1];
}

template <class T>
class Resample : public Plan {
 public:
  TINYFLUX_PLANNING explicit Resample(const Request& request)
      : starts_(request.integers("starts")),
        memory_(longer(request), request.integer("axis")),
        inputs_(request[1].shape[request.integer("axis")]),
        outputs_(starts_.size() - 1),
        rows_(memory_.outer * outputs_, (starts_.back() / outputs_ + 2) * memory_.inner,
              request.threads) {
    const auto &sources = request.integers("sources"), &weights = request.integers("weights");
    for (size_t k = 0; k < sources.size(); ++k) {
      taps_.push_back({sources[k] * memory_.inner, T(std::bit_cast<double>(weights.at(k)))});
    }
  }

  void run(const Launch& launch) const override {
    const int64_t inner = memory_.inner;
    rows_.run([&](int64_t begin, int64_t end, int) {
      while (begin < end) {
        const int64_t first = begin % outputs_, count = std::min(outputs_ - first, end - begin);
        const T* x = launch.get<T>(1) + begin / outputs_ * inputs_ * inner;
        T* y = launch.get<T>(0) + begin * inner;
        inner == 1 ? numbers(y, x, &starts_[first], count) : rows(y, x, &starts_[first], count);
        begin += count;
      }
    });
  }

 private:
  struct Tap {
    int64_t offset;
    T weight;
  };

  void numbers(T* y, const T* x, const int64_t* starts, int64_t count) const {
    const Tap *taps = taps_.data(), *tap = taps + starts[0];
    for (int64_t o = 0; o < count; ++o) {
      T sum = 0;
      for (; tap != taps + starts[o + 1]; ++tap) {
        sum += tap->weight * x[tap->offset];
        conceal(tap);  // There are too few taps for the compiler's vector loop to pay.
      }
      y[o] = sum;
    }
  }

  void rows(T* y, const T* x, const int64_t* starts, int64_t count) const {
    for (int64_t o = 0; o < count; ++o, y += memory_.inner) {
      const Tap *first = taps_.data() + starts[o], *last = taps_.data() + starts[o + 1];
      sweep<T>(memory_.inner, [=](auto at) {
        Vec<T> sum{};
        for (const Tap* tap = first; tap != last; ++tap)
          sum += tap->weight * at.load(x + tap->offset);
        at.store(y, sum);
      });
    }
  }

  std::vector<int64_t> starts_;
  std::vector<Tap> taps_;
  AroundAxis memory_;
  int64_t inputs_, outputs_;
  Partition rows_;
};

PlanPtr prepare(const Request& request) {
  const Operand &y = request[0], &x = request[1];
  const Dims order = longer(request).order();
  if (x.dtype != y.dtype || !x.is_dense_in(order) || !y.is_dense_in(order)) return nullptr;
  return plan_for_float<Resample>(x.dtype, request);
}

const Register resample("resample", prepare);

}  // namespace
}  // namespace tinyflux::cpu::resample
