// Matrix products as dot products, for operands that both run along the depth.
//
// `x @ weight.T` with few rows would spend longer transposing the weight than multiplying by it.
// Here vectors run along k instead, so the weight is read once, in order, at memory speed.
#pragma once

#include "cpu/microkernel.h"

namespace tinyflux::cpu {

// c(i, j) = sum over p of a[i * a_stride + p] * b[j * b_stride + p], through the epilogue.
template <class T>
void dot_gemm(int64_t m, int64_t n, int64_t k, const T* a, int64_t a_stride, const T* b,
              int64_t b_stride, T* c, int64_t c_stride, const Epilogue<T>& epilogue);

}  // namespace tinyflux::cpu
