// What kernels on every device ask of their operands while planning.
#pragma once

#include "core/kernel.h"

namespace tinyflux {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline Layout axes_of(const Layout& layout, int begin, int end) {
  return {layout.dtype, Dims(layout.shape.begin() + begin, layout.shape.begin() + end),
          Dims(layout.strides.begin() + begin, layout.strides.begin() + end)};
}

// A dense array's memory as (outer, length, inner) around one axis.
struct AroundAxis {
  int64_t outer, length, inner;

  AroundAxis(const Layout& x, int axis)
      : length(x.shape[axis]), inner(length > 1 ? x.strides[axis] : 1) {
    outer = x.size() / (length * inner);
  }
};

// Whether an operand is absent, or else has the dtype of `x` and lies in memory as it does.
inline bool absent_or_like(const Operand& operand, const Layout& x) {
  return !operand.present() || (operand.dtype == x.dtype && operand.same_addressing(x));
}

// Whether an operand is absent, or else `count` row-major elements of `dtype`.
inline bool absent_or_flat(const Operand& operand, DType dtype, int64_t count) {
  return !operand.present() ||
         (operand.dtype == dtype && operand.size() == count && operand.is_row_major());
}

}  // namespace tinyflux
