// Moving short rows and square blocks through vector registers.
#pragma once

#include <utility>

#include "cpu/simd.h"

// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define TINYFLUX_UNROLL _Pragma("GCC unroll 64")

namespace tinyflux::cpu {

// Hides a value's origin. The optimiser otherwise rewrites a loop with an offset for each of its
// addresses and a copy for each special stride, which spills registers and is slow to start.
template <class Value>
TINYFLUX_INLINE void conceal(Value& value) {
  asm("" : "+r"(value));
}

// `memcpy` without the call, for rows a few vectors long.
template <class T>
TINYFLUX_INLINE void copy_row(const T* from, int64_t count, T* to) {
  for (; count > kLanes<T>; count -= kLanes<T>, from += kLanes<T>, to += kLanes<T>) {
    Vec<T> value = load(from);
    conceal(from);
    store(to, value);
  }
  store(to, load(from, count), count);
}

// `memset` without the call.
template <class T>
TINYFLUX_INLINE void zero_row(T* to, int64_t count) {
  for (; count > 0; count -= kLanes<T>, to += kLanes<T>) {
    store(to, Vec<T>{}, count < kLanes<T> ? count : kLanes<T>);
  }
}

// Lane i of the result is lane `Index[i]` of `a` followed by `b`.
template <int... Index, class V>
TINYFLUX_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Index...});
#endif
}

// Swaps the off-diagonal blocks of size `Block`, then those of half that size, and so on.
template <int Block, class V, int... I>
TINYFLUX_INLINE void swap_blocks(V* rows, std::integer_sequence<int, I...> indices) {
  constexpr int lanes = sizeof...(I);
  TINYFLUX_UNROLL for (int i = 0; i < lanes; ++i) {
    if (i & Block) continue;
    V upper = rows[i], lower = rows[i + Block];
    rows[i] = shuffle<(I & Block ? lanes + I - Block : I)...>(upper, lower);
    rows[i + Block] = shuffle<(I & Block ? lanes + I : I + Block)...>(upper, lower);
  }
  if constexpr (Block > 1) swap_blocks<Block / 2>(rows, indices);
}

template <class V, int Lanes>
TINYFLUX_INLINE void transpose(V (&rows)[Lanes]) {
  static_assert(Lanes == kLanes<Lane<V>>);
  swap_blocks<Lanes / 2>(rows, std::make_integer_sequence<int, Lanes>());
}

// Lane j of `block[i]` is `from[j * stride + i]` for i below `rows` and j below `columns`, else 0.
template <class T>
TINYFLUX_INLINE void load_transposed(const T* from, int64_t stride, int64_t rows, int64_t columns,
                                     Vec<T> (&block)[kLanes<T>]) {
  if (rows == kLanes<T> && columns == kLanes<T>) {
    TINYFLUX_UNROLL for (int j = 0; j < kLanes<T>; ++j) block[j] = load(from + j * stride);
  } else {
    TINYFLUX_UNROLL for (int j = 0; j < kLanes<T>; ++j) {
      block[j] = j < columns ? load(from + j * stride, rows) : Vec<T>{};
    }
  }
  transpose(block);
}

// to[i * to_stride + j] = from[j * from_stride + i], for at most `kLanes<T>` rows and columns.
template <class T>
inline void transpose_block(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                            int64_t rows, int64_t columns) {
  Vec<T> block[kLanes<T>];
  load_transposed(from, from_stride, rows, columns, block);
  TINYFLUX_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < rows) store(to + i * to_stride, block[i], columns);
  }
}

}  // namespace tinyflux::cpu
