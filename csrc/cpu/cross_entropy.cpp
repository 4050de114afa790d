// The cross-entropy of logits against integer labels. With s the smoothing and p = softmax(logits),
// a row whose label is y loses
//
//   -(1 - s) weight[y] log p[y]  -  s / C  sum over c of weight[c] log p[c].
//
//   cross_entropy           loss, logits, labels, weight?, smoothing
//   cross_entropy_backward  dlogits, logits, labels, weight?, smoothing, dloss
//
// `logits` is (..., C) and not empty, `labels` is int64 of shape (...) and `weight` is (C,), all
// row-major. The forward pass keeps nothing, since the backward pass needs one exponential per
// logit either way. A label outside [0, C) that is not ignored throws before anything is written.
//
// Attributes:
//   reduction  0: `loss` has the labels' shape. 1: it is the sum. 2: it is the sum divided by that
//              of weight[y] over the rows that are not ignored.
//   ignore     no integer or one: a label whose rows have no loss and no gradient.
#include "core/errors.h"
#include "cpu/softmax.h"

namespace tinyflux::cpu::cross_entropy {
namespace {

enum { kOut, kLogits, kLabels, kWeight, kSmoothing, kDloss };
enum class Reduction { None, Sum, Mean };

template <class T>
class CrossEntropy : public Plan {
 protected:
  explicit CrossEntropy(const Request& request)
      : reduction_(Reduction(request.integer("reduction"))),
        ignore_(request.integers("ignore")),
        classes_(request[kLogits].shape.back()),
        rows_(request[kLabels].size()),
        batch_(RowTotals<T>::rows_for(classes_)),
        partition_(rows_, 4 * classes_ + 16, request.threads) {}

  bool ignored(int64_t label) const { return !ignore_.empty() && label == ignore_[0]; }

  // Checks the labels, and returns what the sum of the losses is to be divided by.
  double divisor(const Launch& launch) const {
    const int64_t* labels = launch.get<int64_t>(kLabels);
    const T* weight = launch.get<T>(kWeight);
    double total = 0;
    for (int64_t r = 0; r < rows_; ++r) {
      if (ignored(labels[r])) continue;
      if (labels[r] < 0 || labels[r] >= classes_) throw label_error(labels[r], classes_);
      total += weight ? weight[labels[r]] : 1;
    }
    return reduction_ == Reduction::Mean ? total : 1;
  }

  Reduction reduction_;
  std::vector<int64_t> ignore_;
  int64_t classes_, rows_, batch_;
  Partition partition_;
};

template <class T>
class Forward : public CrossEntropy<T> {
  using CrossEntropy<T>::partition_;

 public:
  explicit Forward(const Request& request)
      : CrossEntropy<T>(request), sums_(this->template reserve<double>(partition_.chunks())) {}

  void run(const Launch& launch) const override {
    const double divisor = this->divisor(launch);
    double* sums = Plan::scratch<double>(launch, sums_);
    partition_.run([&](int64_t begin, int64_t end, int) {
      RowTotals<T> totals;
      double sum = 0;
      for (int64_t first = begin; first < end; first += this->batch_) {
        sum += run_rows(launch, first, std::min(this->batch_, end - first), totals);
      }
      sums[partition_.chunk_of(begin)] = sum;
    });
    if (this->reduction_ == Reduction::None) return;
    *launch.get<T>(kOut) = std::accumulate(sums, sums + partition_.chunks(), 0.0) / divisor;
  }

 private:
  double run_rows(const Launch& launch, int64_t first, int64_t count, RowTotals<T>& totals) const {
    const int64_t n = this->classes_, *labels = launch.get<int64_t>(kLabels) + first;
    const T *x = launch.get<T>(kLogits) + first * n, *weight = launch.get<T>(kWeight);
    const T smoothing = launch.real(kSmoothing);
    const auto [maxima, sums] = find_normalizers<T>(x, count, n, nullptr, totals);
    const Vec<T> logs = log(sums);
    double total = 0;
    for (int64_t r = 0; r < count; ++r, x += n) {
      const T maximum = maxima[r], log_sum = logs[r];
      T loss = 0;
      if (const int64_t y = labels[r]; !this->ignored(y)) {
        loss = (1 - smoothing) * (weight ? weight[y] : 1) * (maximum - x[y] + log_sum);
        if (smoothing != 0) {
          loss += smoothing / n * sum_lanes(sum_over<T>(n, [=](auto at) {
                    Vec<T> surprise = maximum - at.load(x) + log_sum;
                    return weight ? surprise * at.load(weight) : surprise;
                  }));
        }
      }
      if (this->reduction_ == Reduction::None) launch.get<T>(kOut)[first + r] = loss;
      total += loss;
    }
    return total;
  }

  size_t sums_;
};

template <class T>
class Backward : public CrossEntropy<T> {
 public:
  explicit Backward(const Request& request) : CrossEntropy<T>(request) {}

  void run(const Launch& launch) const override {
    const T share = 1 / this->divisor(launch), *weight = launch.get<T>(kWeight);
    const int64_t n = this->classes_;
    const T total_weight = weight ? std::accumulate(weight, weight + n, 0.0) : n;
    this->partition_.run([&](int64_t begin, int64_t end, int) {
      RowTotals<T> totals;
      for (int64_t first = begin; first < end; first += this->batch_) {
        run_rows(launch, first, std::min(this->batch_, end - first), share, total_weight, totals);
      }
    });
  }

 private:
  void run_rows(const Launch& launch, int64_t first, int64_t count, T share, T total_weight,
                RowTotals<T>& totals) const {
    const int64_t n = this->classes_, *labels = launch.get<int64_t>(kLabels) + first;
    const T *weight = launch.get<T>(kWeight), *dloss = launch.get<T>(kDloss);
    const T smoothing = launch.real(kSmoothing);
    T* dx = launch.get<T>(kOut) + first * n;
    const T* x = launch.get<T>(kLogits) + first * n;
    const Vec<T> inverses = 1 / find_normalizers(x, count, n, dx, totals).sums;
    for (int64_t r = 0; r < count; ++r, dx += n) {
      const int64_t y = labels[r];
      const T upstream = dloss[this->reduction_ == Reduction::None ? first + r : 0];
      if (this->ignored(y) || upstream == 0) {
        std::fill_n(dx, n, 0);
        continue;
      }
      // The target puts `peak` on the label and `floor * weight[c]` on every class.
      const T peak = upstream * share * (1 - smoothing) * (weight ? weight[y] : 1);
      const T floor = upstream * share * smoothing / n;
      const T factor = (peak + floor * total_weight) * inverses[r];
      sweep<T>(n, [=](auto at) {
        at.store(dx, at.load(dx) * factor - (weight ? floor * at.load(weight) : splat(floor)));
      });
      dx[y] -= peak;
    }
  }
};

// `loss` is the operand that has the loss's shape.
bool suits(const Request& request, int loss) {
  const Operand& logits = request[kLogits];
  if (logits.ndim() == 0 || logits.size() == 0 || !logits.is_row_major()) return false;
  const int64_t classes = logits.shape.back(), rows = logits.size() / classes;
  const bool reduced = Reduction(request.integer("reduction")) != Reduction::None;
  return absent_or_flat(request[kLabels], DType::Int64, rows) &&
         absent_or_flat(request[kWeight], logits.dtype, classes) &&
         absent_or_flat(request[loss], logits.dtype, reduced ? 1 : rows);
}

PlanPtr prepare_forward(const Request& request) {
  return suits(request, kOut) ? plan_for_float<Forward>(request[kLogits].dtype, request) : nullptr;
}

PlanPtr prepare_backward(const Request& request) {
  if (!suits(request, kDloss) || !absent_or_like(request[kOut], request[kLogits])) return nullptr;
  return plan_for_float<Backward>(request[kLogits].dtype, request);
}

const Register forward("cross_entropy", prepare_forward);
const Register backward("cross_entropy_backward", prepare_backward);

}  // namespace
}  // namespace tinyflux::cpu::cross_entropy
