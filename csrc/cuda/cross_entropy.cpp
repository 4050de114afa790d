// "cross_entropy" and "cross_entropy_backward".
#include "cuda/expression.h"
#include "cuda/geometry.h"

namespace tinyflux::cuda::cross_entropy {

enum { kOut, kLogits, kLabels, kWeight, kSmoothing, kDloss };
enum { kNone, kSum, kMean };

template <bool Forward>
bool schedule_cross_entropy(Schedule& schedule, const Call& call) {
  const Value logits = call[kLogits], loss = call[Forward ? kOut : kDloss];
  if (!is_float(logits.dtype) || logits.ndim() == 0 || logits.size() == 0) return false;
  const int64_t classes = logits.shape.back(), rows = logits.size() / classes;
  const int64_t reduction = call.integer("reduction");
  if (!logits.is_row_major() || !absent_or_flat(call[kLabels], DType::Int64, rows) ||
      !absent_or_flat(call[kWeight], wide(logits.dtype), classes) ||
      !absent_or_flat(loss, loss.dtype, reduction == kNone ? rows : 1) ||
      !(Forward || absent_or_like(call[kOut], logits))) {
    return false;
  }

  const DType real = wide(logits.dtype);
  const Source source = Source("cross_entropy.cu").type("T", logits.dtype).type("Loss", loss.dtype);
  const Lines lines(logits, logits.ndim() - 1);
  const std::vector<int64_t>& ignore = call.integers("ignore");
  const Parameters targets(call.values(kLabels, kDloss), classes, ignore.size(),
                           ignore.empty() ? 0 : ignore[0], schedule.gpu.fault_address());
  Value divisor = Value::absent();
  if (reduction == kMean) {
    const Value weights = schedule.temporary(real, {rows});
    schedule.launch(source, "weigh", one_thread_each(rows), weights, rows, targets);
    reduce(schedule, {divisor = schedule.temporary(real, {})}, {weights}, {real, "y[0] = x[0];"});
  }
  if (Forward) {
    const Value losses = schedule.temporary(real, {rows});
    schedule.launch(source, "forward", lines.grid, losses, logits, lines.parameters, targets);
    reduce(schedule, {loss.reshaped({loss.size()})}, {losses, or_else(divisor, 1)},
           {real, "y[0] = x[0] / x[1];"});
  } else {
    schedule.launch(source, "backward", lines.grid, call[kOut], logits, lines.parameters, targets,
                    loss, reduction == kNone, divisor);
  }
  return true;
}

const Register forward("cross_entropy", schedule_cross_entropy<true>);
const Register backward("cross_entropy_backward", schedule_cross_entropy<false>);

}  // namespace tinyflux::cuda::cross_entropy
