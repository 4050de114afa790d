#include "cpu/conv/taps.h"

#include <numeric>

namespace tinyflux::cpu {
namespace {

struct AxisTap {
  int64_t index, offset;
};

// The taps along one axis by phase, each with its source pixel for window 0, in increasing order.
std::vector<std::vector<AxisTap>> axis_taps(const Convolution& conv, int axis) {
  const int64_t stride = conv.stride[axis], input = conv.input.size[axis];
  const bool transposed = conv.pass == Pass::InputGradient;
  std::vector<std::vector<AxisTap>> phases(transposed ? std::min(stride, input) : 1);
  for (int64_t index = 0; index < conv.kernel[axis]; ++index) {
    const int64_t offset = index * conv.dilation[axis] - conv.pad[axis];
    if (offset >= input || offset + (conv.output.size[axis] - 1) * stride < 0) continue;
    if (!transposed) {
      phases[0].push_back({index, offset});
    } else if (int64_t remainder = (offset % stride + stride) % stride; remainder < input) {
      phases[remainder].insert(phases[remainder].begin(), {index, (remainder - offset) / stride});
    }
  }
  return phases;
}

}  // namespace

Taps::Taps(const Convolution& conv) : slots(conv.taps, -1) {
  const bool transposed = conv.pass == Pass::InputGradient;
  std::vector<std::vector<AxisTap>> axes[kAxes];
  Point phase_counts;
  for (int i = 0; i < kAxes; ++i) {
    axes[i] = axis_taps(conv, i);
    phase_counts[i] = axes[i].size();
    target_step[i] = transposed ? conv.stride[i] : 1;
    grid[i] = ceil_div(conv.target().size[i], target_step[i]);

    std::vector<AxisTap*> all;
    for (auto& phase : axes[i]) {
      for (AxisTap& tap : phase) all.push_back(&tap);
    }
    int64_t first = all.empty() ? 0 : all[0]->offset, step = transposed ? 1 : conv.stride[i];
    for (AxisTap* tap : all) first = std::min(first, tap->offset);
    int64_t skip = step;  // Pixels that no tap reads stay out of the patch where they can.
    for (AxisTap* tap : all) skip = std::gcd(skip, tap->offset - first);
    for (AxisTap* tap : all) {
      tap->offset = (tap->offset - first) / skip;
      window.reach[i] = std::max(window.reach[i], tap->offset + 1);
    }
    window.first[i] = first, window.skip[i] = skip, window.step[i] = step / skip;
  }

  const Point tap_strides = dense_strides(conv.kernel, 1);
  for_each_point(phase_counts, [&](const Point& remainder) {
    Phase phase{remainder, {}, int64_t(used.size()), 1};
    Point counts;
    for (int i = 0; i < kAxes; ++i) counts[i] = axes[i][remainder[i]].size();
    for_each_point(counts, [&](const Point& which) {
      Point index, offset;
      for (int i = 0; i < kAxes; ++i) {
        const AxisTap& tap = axes[i][remainder[i]][which[i]];
        index[i] = tap.index, offset[i] = tap.offset;
      }
      slots[dot(index, tap_strides)] = used.size();
      used.push_back(dot(index, tap_strides));
      phase.offsets.push_back(offset);
    });
    const std::vector<AxisTap>& row = axes[3][remainder[3]];
    if (!row.empty() && row.back().offset - row.front().offset + 1 == counts[3])
      phase.run = counts[3];
    phases.push_back(std::move(phase));
  });
}

}  // namespace tinyflux::cpu
