// NumPy's rules for indexing, broadcasting and reshaping, as functions of layouts.
#pragma once

#include <optional>

#include "core/errors.h"
#include "core/layout.h"

namespace tinyflux {

// Widens `shape` to take in `other`. False, leaving it unspecified, if they do not broadcast.
inline bool broadcast_with(Dims& shape, const Dims& other) {
  if (other.size() > shape.size()) {
    Dims wider(other.size(), 1);
    std::copy(shape.begin(), shape.end(), wider.end() - shape.size());
    shape = wider;
  }
  for (int i = 0, j = shape.size() - other.size(); i < other.size(); ++i, ++j) {
    if (shape[j] == 1) shape[j] = other[i];
    if (other[i] != 1 && other[i] != shape[j]) return false;
  }
  return true;
}

inline std::optional<Layout> broadcast_to(const Layout& layout, const Dims& shape) {
  int added = shape.size() - layout.ndim();
  if (added < 0) return {};
  Layout result{layout.dtype, shape, Dims(shape.size())};
  for (int i = 0; i < layout.ndim(); ++i) {
    if (layout.shape[i] == shape[added + i]) {
      result.strides[added + i] = layout.strides[i];
    } else if (layout.shape[i] != 1) {
      return {};
    }
  }
  return result;
}

// The same elements in row-major order under a `shape` of equal size, if strides can express that.
inline std::optional<Layout> reshape(const Layout& layout, const Dims& shape) {
  Layout result = Layout::row_major(layout.dtype, shape);
  if (layout.size() <= 1) return result;
  // From the innermost axis out, deal each evenly spaced run of old axes to the new ones.
  int old = layout.ndim() - 1;
  int64_t left = 1, stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    for (; left % shape[i] != 0; --old) {
      if (layout.shape[old] == 1) continue;
      if (left == 1) stride = layout.strides[old];
      if (layout.strides[old] != stride * left) return {};
      left *= layout.shape[old];
    }
    result.strides[i] = stride;
    stride *= shape[i];
    left /= shape[i];
  }
  return result;
}

// False only if no two indices reach the same element.
inline bool may_repeat(const Layout& layout) {
  if (layout.size() == 0) return false;
  Dims order = layout.order();
  int64_t reach = 1;
  for (int i = layout.ndim() - 1; i >= 0; --i) {
    int64_t size = layout.shape[order[i]], stride = std::abs(layout.strides[order[i]]);
    if (size > 1 && stride < reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

}  // namespace tinyflux
