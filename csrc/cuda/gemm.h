// Matrix products through cuBLAS.
#pragma once

#include "cuda/schedule.h"

namespace tinyflux::cuda {

// `out = activation(a @ b + addend)`, with operands as for the "gemm" kernel. False to decline.
bool gemm(Schedule& schedule, const Value& out, const Value& a, const Value& b,
          const Value& addend = Value::absent(), int64_t activation = 0);

}  // namespace tinyflux::cuda
