// Element types.
#pragma once

#include <cstdint>

namespace tinyflux {

// The order is that of `tinyflux.core.dtypes.ALL`, which names them by position.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64
};
inline constexpr int kNumDTypes = 10;

constexpr int64_t itemsize(DType dtype) {
  constexpr int64_t sizes[kNumDTypes] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }

}  // namespace tinyflux
