// Copies and products around a tile, with their own forms where small heads would be slow.
#pragma once

#include "cpu/gemm/microkernel.h"
#include "cpu/transpose.h"

namespace tinyflux::cpu::attention {

// How many positions lie along the vectors of a tile, and so the stride of its rows.
template <class T>
inline constexpr int64_t kWidth = 256 / sizeof(T);

// Keeps the compiler from reordering independent sums into one long chain after another.
template <class V>
TINYFLUX_INLINE void settle([[maybe_unused]] V& sum) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(sum));
#endif
}

// `copy_matrix` for rows with adjacent columns. Rows of half a vector move as that, since a partial
// store of a whole one would straddle cache lines.
template <class T>
void copy_rows(int64_t rows, int64_t columns, Matrix<T> from, T* to, int64_t to_stride) {
  if (2 * columns != kLanes<T>) return copy_matrix(rows, columns, from, to, to_stride);
  for (int64_t i = 0; i < rows; ++i) {
    std::memcpy(to + i * to_stride, from.from(i, 0).data, kVectorBytes / 2);
  }
}

// to (depth, `kWidth`) = `factor` times the transpose of `count` rows, padded with zeros to whole
// vectors. A `Depth` below the lanes bounds `depth`, which spares shuffles.
template <class T, int Depth = kLanes<T>>
[[gnu::noinline]] void pack_across(Matrix<T> rows, int64_t count, int64_t depth, T factor, T* to) {
  constexpr int lanes = kLanes<T>;
  if (Depth == lanes && 2 * depth <= lanes)
    return pack_across<T, lanes / 2>(rows, count, depth, factor, to);
  for (int64_t i = 0; i < count; i += lanes) {
    for (int64_t d = 0; d < depth; d += lanes) {
      Vec<T> block[lanes];
      const int64_t part = std::min<int64_t>(lanes, depth - d);
      TINYFLUX_UNROLL for (int r = 0; r < lanes; ++r) {
        block[r] = i + r < count ? load(rows.from(i + r, d).data, part) : Vec<T>{};
      }
      transpose(block);
      TINYFLUX_UNROLL for (int r = 0; r < Depth; ++r) {
        if (r < part) store(to + (d + r) * kWidth<T> + i, block[r] * factor);
      }
    }
  }
}

// The reverse: `count` rows, `stride` apart, from (depth, `kWidth`).
template <class T>
[[gnu::noinline]] void unpack_across(const T* from, int64_t count, int64_t depth, T* to,
                                     int64_t stride) {
  constexpr int lanes = kLanes<T>, half = lanes / 2;
  if (depth != half || half == 1)
    return copy_matrix<T>(count, depth, {from, 1, kWidth<T>}, to, stride);
  for (int64_t i = 0; i < count; i += lanes) {
    Vec<T> block[lanes] = {};
    TINYFLUX_UNROLL for (int d = 0; d < half; ++d) block[d] = load(from + d * kWidth<T> + i);
    // Transposes the two halves side by side.
    swap_blocks<std::max(half / 2, 1)>(block, std::make_integer_sequence<int, lanes>());
    TINYFLUX_UNROLL for (int r = 0; r < lanes; ++r) {
      const T* row = reinterpret_cast<const T*>(&block[r % half]) + r / half * half;
      if (i + r < count) std::memcpy(to + (i + r) * stride, row, half * sizeof(T));
    }
  }
}

// A shallow product keeps its columns of `b` in registers, if they fit, while the rows of `a` go
// by.
template <class T, int Depth, int Vectors>
TINYFLUX_INLINE void shallow_columns(int64_t rows, const T* a, const T* b, T* tile) {
  constexpr bool holds = Depth * Vectors + kRegisters / 4 + 2 <= kRegisters;
  Vec<T> right[Depth][Vectors];
  auto fetch = [&](int d) __attribute__((always_inline)) {
    TINYFLUX_UNROLL for (int j = 0; j < Vectors; ++j) {
      right[d][j] = load(b + d * kWidth<T> + j * kLanes<T>);
    }
  };
  TINYFLUX_UNROLL for (int d = 0; holds && d < Depth; ++d) fetch(d);
  auto pass = [&]<int Rows>() __attribute__((always_inline)) {
    for (; rows >= Rows; rows -= Rows, a += Rows * Depth, tile += Rows * kWidth<T>) {
      Vec<T> sums[Rows * Vectors] = {};
      TINYFLUX_UNROLL for (int d = 0; d < Depth; ++d) {
        if (!holds) fetch(d);
        TINYFLUX_UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
          sums[i] += a[i / Vectors * Depth + d] * right[d][i % Vectors];
          settle(sums[i]);
        }
      }
      TINYFLUX_UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
        store(tile + i / Vectors * kWidth<T> + i % Vectors * kLanes<T>, sums[i]);
      }
    }
  };
  // Enough sums to hide the latency.
  pass.template operator()<(holds ? kRegisters / 4 : 10) / Vectors>();
  pass.template operator()<1>();
}

template <class T, int Depth>
void shallow_product(int64_t rows, int64_t width, const T* a, const T* b, T* tile) {
  int64_t j = 0;
  for (; j + kLanes<T> < width; j += 2 * kLanes<T>) {
    shallow_columns<T, Depth, 2>(rows, a, b + j, tile + j);
  }
  if (j < width) shallow_columns<T, Depth, 1>(rows, a, b + j, tile + j);
}

// tile (rows, width) = a (rows, depth) @ b (depth, width), for a dense `a` and whole vectors.
template <class T>
void score(int64_t rows, int64_t width, int64_t depth, const T* a, const T* b, T* tile) {
  if (depth == 4) return shallow_product<T, 4>(rows, width, a, b, tile);
  if (depth == 8) return shallow_product<T, 8>(rows, width, a, b, tile);
  small_gemm<T>(rows, width, depth, {a, depth}, b, kWidth<T>, tile, kWidth<T>);
}

// Sums rows of `b` that are only half a vector long, two at a time. Each two are interleaved, so
// that their two adjacent factors reach the right lanes by being broadcast as one double.
class PairedRows {
 public:
  static constexpr int kRows = 10;  // `add_product` reads its tile up to a multiple of this

  static constexpr bool suits(int64_t depth) { return 2 * depth <= kLanes<float>; }

  // `pairs` needs a vector for each two rows of the dense b (count, depth).
  static void pack(const float* b, int64_t count, int64_t depth, float* pairs) {
    for (int64_t j = 0; j < count; j += 2, b += 2 * depth, pairs += kLanes<float>) {
      const V second = j + 1 < count ? load(b + depth, depth) : V{};
      store(pairs, interleave(load(b, depth), second, kIndices));
    }
  }

  // c (rows, depth) += factor * tile (rows, count) @ b. May zero one more column of the tile.
  static void add_product(int64_t rows, int64_t count, int64_t depth, float* tile,
                          const float* pairs, float factor, float* c) {
    constexpr int64_t line = kWidth<float>;
    for (int64_t i = 0; count % 2 && i < rows; ++i) tile[i * line + count] = 0;
    for (int64_t i = 0; i < rows; i += kRows, tile += kRows * line) {
      V sums[kRows] = {};
      for (int64_t j = 0; j < count; j += 2) {
        const V right = load(pairs + j * (kLanes<float> / 2));
        TINYFLUX_UNROLL for (int r = 0; r < kRows; ++r) {
          double both;
          std::memcpy(&both, tile + r * line + j, sizeof both);
          sums[r] += (V)splat(both) * right;
        }
      }
      // A partial load waits for an earlier store that its whole vector overlaps, so loads go
      // first.
      TINYFLUX_UNROLL for (int r = 0; r < kRows; ++r) {
        if (i + r >= rows) continue;
        sums[r] = load(c + (i + r) * depth, depth) + factor * add_neighbours(sums[r], kIndices);
      }
      TINYFLUX_UNROLL for (int r = 0; r < kRows; ++r) {
        if (i + r < rows) store(c + (i + r) * depth, sums[r], depth);
      }
    }
  }

 private:
  using V = Vec<float>;
  static constexpr auto kIndices = std::make_integer_sequence<int, kLanes<float>>();

  template <int... I>
  TINYFLUX_INLINE static V interleave(V a, V b, std::integer_sequence<int, I...>) {
    return shuffle<(I / 2 + I % 2 * kLanes<float>)...>(a, b);
  }
  template <int... I>
  TINYFLUX_INLINE static V add_neighbours(V a, std::integer_sequence<int, I...>) {
    return shuffle<(2 * I)...>(a, a) + shuffle<(2 * I + 1)...>(a, a);
  }
};

}  // namespace tinyflux::cpu::attention
