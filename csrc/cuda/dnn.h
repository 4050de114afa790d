// The work that cuDNN may take, and the choice between it and our own kernels.
#pragma once

#include <optional>
#include <utility>

#include "cuda/expression.h"

namespace tinyflux::cuda {

struct Convolution {
  enum Pass { kForward, kInputGradient, kWeightGradient } pass;
  Value x, y, w, addend;
  std::vector<int64_t> stride, pad, dilation;
  int64_t groups, activation;

  const Value& result() const { return pass == kForward ? y : pass == kInputGradient ? x : w; }
  // The addend, with a bias lying along the channels.
  Value broadcast_addend() const {
    if (addend.ndim() != 1) return addend;
    Dims shape(result().ndim(), 1);
    shape[1] = addend.size();
    return addend.reshaped(shape);
  }
};

struct Attention {
  Value q, k, v, mask, bias, length, state, scale, keep, out, stats;
  bool causal;
};

struct AttentionGradient : Attention {
  Value dq, dk, dv, dbias, dout;
};

struct ChannelNorm {
  Value y, statistics, running_mean, running_var, x, weight, bias, eps, momentum;
  int64_t activation;
};

struct ChannelNormGradient {
  Value dx, dweight, dbias, dy, x, statistics, weight, bias;
  int64_t activation;
};

struct DnnSteps {
  Schedule::Step run;
  Values aligned;  // cuDNN assumes that each of these starts on a multiple of 16 bytes.
};

// Nothing if cuDNN is not in use, or declines. The norms must be training on a whole batch.
std::optional<DnnSteps> dnn_steps(Schedule& schedule, const Convolution& conv);
std::optional<DnnSteps> dnn_steps(Schedule& schedule, const Attention& attention);
std::optional<DnnSteps> dnn_steps(Schedule& schedule, const AttentionGradient& attention);
std::optional<DnnSteps> dnn_steps(Schedule& schedule, const ChannelNorm& norm);
std::optional<DnnSteps> dnn_steps(Schedule& schedule, const ChannelNormGradient& norm);

// Adds cuDNN's steps if `theirs` gives any, and otherwise those that `ours` adds. Ours also serve
// any launch whose operands turn out not to be aligned.
inline void prefer(Schedule& schedule, const std::function<std::optional<DnnSteps>()>& theirs,
                   const std::function<void()>& ours) {
  // Only one of the two runs, so they share the workspace.
  const size_t start = schedule.workspace;
  const std::optional<DnnSteps> steps = theirs();
  const size_t their_end = std::exchange(schedule.workspace, start);
  schedule.variant = steps ? "cudnn" : "tinyflux";
  if (!steps) return ours();
  schedule.add([steps = *steps, fallback = schedule.nested(ours)](const Launch& launch) {
    auto is_aligned = [&](const Value& x) { return uintptr_t(x.address(launch)) % 16 == 0; };
    (std::ranges::all_of(steps.aligned, is_aligned) ? steps.run : fallback)(launch);
  });
  schedule.workspace = std::max(schedule.workspace, their_end);
}

}  // namespace tinyflux::cuda
