// Moving short rows and square blocks through vector registers.
#pragma once

#include <utility>

#include "cpu/simd.h"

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
  auto swap = [](V upper, V lower, V& first, V& second) __attribute__((always_inline)) {
    first = shuffle<(I & Block ? lanes + I - Block : I)...>(upper, lower);
    second = shuffle<(I & Block ? lanes + I : I + Block)...>(upper, lower);
  };
  if constexpr (Block == 2 && sizeof(Lane<V>) == 4) {
    // Swapping single lanes takes two instructions on x86, and interleaving them one.
    TINYFLUX_UNROLL for (int first = 0; first < lanes; first += 4) {
      V *r = rows + first, low[2], high[2];
      TINYFLUX_UNROLL for (int i = 0; i < 2; ++i) {
        low[i] = shuffle<(I / 4 * 4 + I / 2 % 2 + I % 2 * lanes)...>(r[2 * i], r[2 * i + 1]);
        high[i] = shuffle<(I / 4 * 4 + I / 2 % 2 + I % 2 * lanes + 2)...>(r[2 * i], r[2 * i + 1]);
      }
      swap(low[0], low[1], r[0], r[1]), swap(high[0], high[1], r[2], r[3]);
    }
  } else {
    TINYFLUX_UNROLL for (int i = 0; i < lanes; ++i) {
      if (!(i & Block)) swap(rows[i], rows[i + Block], rows[i], rows[i + Block]);
    }
    if constexpr (Block > 1) swap_blocks<Block / 2>(rows, indices);
  }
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

// to[i * to_stride + j] = from[j * from_stride + i], for i below `rows` and j below `columns`.
template <class T>
inline void transpose_matrix(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                             int64_t rows, int64_t columns) {
  constexpr int lanes = kLanes<T>;
  for (int64_t j = 0; j < columns; j += lanes) {
    const int64_t width = columns - j < lanes ? columns - j : lanes;
    auto block = [&](int64_t i, int64_t height, int64_t width) __attribute__((always_inline)) {
      Vec<T> square[lanes];
      load_transposed(from + j * from_stride + i, from_stride, height, width, square);
      T* row = to + i * to_stride + j;
      TINYFLUX_UNROLL for (int r = 0; r < lanes; ++r) {
        if (r < height) store(row, square[r], width);
        conceal(row += to_stride);
      }
    };
    int64_t i = 0;
    for (; width == lanes && i + lanes <= rows; i += lanes) block(i, lanes, lanes);
    for (; i < rows; i += lanes) block(i, rows - i < lanes ? rows - i : lanes, width);
  }
}

}  // namespace tinyflux::cpu
