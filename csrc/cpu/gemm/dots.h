// Products with few rows, whose pace is set by reading the other operand.
#pragma once

#include "cpu/gemm/microkernel.h"

namespace tinyflux::cpu {

// c(i, j) = sum over p of a[i * a_stride + p] * b[j * b_stride + p], through the epilogue.
//
// `x @ weight.T` with few rows would spend longer transposing the weight than multiplying by it.
// Here vectors run along k instead, so the weight is read once, in order.
template <class T>
void dot_gemm(int64_t m, int64_t n, int64_t k, const T* a, int64_t a_stride, const T* b,
              int64_t b_stride, T* c, int64_t c_stride, const Epilogue<T>& epilogue);

// c (n) = a (k) @ b (k, n), for a `b` with adjacent columns. A tile one row tall would spend longer
// starting and finishing than reading, so this adds a few whole rows of `b` to `c` at a time.
template <class T>
void add_rows(int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, const Epilogue<T>& epilogue);

}  // namespace tinyflux::cpu
