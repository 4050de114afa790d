// "softmax" and "softmax_backward".
#include "cuda/geometry.h"

namespace tinyflux::cuda::softmax {

template <bool Forward>
bool schedule_softmax(Schedule& schedule, const Call& call) {
  const Value out = call[0];
  auto alike = [&](const Operand& operand) { return absent_or_like(operand, out); };
  if (!is_float(out.dtype) || !out.is_dense() || !std::ranges::all_of(call.operands, alike)) {
    return false;
  }
  const Lines lines(out, call.integer("axis"));
  const Parameters parameters(call.values(0, call.operands.size()), lines.parameters,
                              call.integer("log"));
  schedule.launch(Source("softmax.cu").type("T", out.dtype), Forward ? "forward" : "backward",
                  lines.grid, parameters);
  return true;
}

const Register forward("softmax", schedule_softmax<true>);
const Register backward("softmax_backward", schedule_softmax<false>);

}  // namespace tinyflux::cuda::softmax
