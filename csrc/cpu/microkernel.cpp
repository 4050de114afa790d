#include "cpu/microkernel.h"

#include <array>
#include <utility>

#include "cpu/math.h"
#include "cpu/transpose.h"

namespace tinyflux::cpu {
namespace {

// One step along the depth, the heart of it all: a column of a times a row of b.
template <class V, int Rows, int Vectors, class Left, class Right>
TINYFLUX_INLINE void add_outer_product(V (&sums)[Rows][Vectors], Left left, Right right) {
  V row[Vectors];
  TINYFLUX_UNROLL for (int j = 0; j < Vectors; ++j) row[j] = right(j);
  TINYFLUX_UNROLL for (int i = 0; i < Rows; ++i) {
    TINYFLUX_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += left(i, j) * row[j];
  }
}

template <class T, int Rows, int Vectors, bool Lanewise, bool Masked>
TINYFLUX_INLINE void accumulate(const Tile<T>& tile, int tail, Vec<T> (&sums)[Rows][Vectors]) {
  constexpr int lanes = kLanes<T>;
  if (tile.length == 0) return;
  const T* rows[Rows];
  TINYFLUX_UNROLL for (int i = 0; i < Rows; ++i) conceal(rows[i] = tile.a + tile.a_rows[i]);
  const T* b = tile.b;
  for (int64_t segment = 0; segment < tile.segment_count; ++segment) {
    int64_t at = tile.segments[segment], left = tile.length;
    do {
      add_outer_product(
          sums,
          [&](int i, int j) {
            return Lanewise ? load(rows[i] + at + j * lanes) : splat(rows[i][at]);
          },
          [&](int j) {
            return Masked && j == Vectors - 1 ? load(b + j * lanes, tail) : load(b + j * lanes);
          });
      conceal(at += tile.a_step), conceal(b += tile.b_step);
    } while (--left);
  }
}

template <class T, int Rows, int Vectors, bool Lanewise>
void microkernel(const Tile<T>& tile, int tail) {
  constexpr int lanes = kLanes<T>, last = Vectors - 1;
  Vec<T> sums[Rows][Vectors];
  auto each = [&](auto body) __attribute__((always_inline)) {
    TINYFLUX_UNROLL for (int i = 0; i < Rows; ++i) {
      TINYFLUX_UNROLL for (int j = 0; j < Vectors; ++j) body(sums[i][j]);
    }
  };
  each([](Vec<T>& sum) { sum = Vec<T>{}; });

  // A masked load takes a slot from the multipliers, so whole vectors get a loop of their own.
  if (Lanewise || tail == lanes || tile.b_padded) {
    accumulate<T, Rows, Vectors, Lanewise, false>(tile, tail, sums);
  } else {
    accumulate<T, Rows, Vectors, Lanewise, true>(tile, tail, sums);
  }

  const auto [addend, addend_stride, scale, activation] = tile.epilogue;
  const int64_t *c_rows = tile.c_rows, c_stride = tile.c_stride;
  T* c = tile.c;
  if (scale != 1) each([scale = scale](Vec<T>& sum) { sum *= scale; });
  if (addend) {
    TINYFLUX_UNROLL for (int i = 0; i < Rows; ++i) {
      const T* row = addend + c_rows[i] * addend_stride;
      TINYFLUX_UNROLL for (int j = 0; j < last; ++j) sums[i][j] += load(row + j * lanes);
      sums[i][last] += load(row + last * lanes, tail);
    }
  }
  if (activation == Activation::Relu) each([](Vec<T>& sum) { sum = sum < 0 ? 0 : sum; });
  TINYFLUX_UNROLL for (int i = 0; i < Rows; ++i) {
    T* row = c + c_rows[i] * c_stride;
    TINYFLUX_UNROLL for (int j = 0; j < last; ++j) store(row + j * lanes, sums[i][j]);
    store(row + last * lanes, sums[i][last], tail);
  }
}

template <class T, int Rows, int Vectors, int RowStride>
void dense_microkernel(int64_t k, const T* a, int64_t a_step, const T* b, T* c, bool add) {
  constexpr int lanes = kLanes<T>;
  Vec<T> sums[Rows][Vectors];
  auto each = [&](auto body) __attribute__((always_inline)) {
    TINYFLUX_UNROLL for (int i = 0; i < Rows * Vectors; ++i)
        body(sums[i / Vectors][i % Vectors], c + i * lanes);
  };
  if (add) {
    each([](Vec<T>& sum, T* at) { sum = load(at); });
  } else {
    each([](Vec<T>& sum, T*) { sum = Vec<T>{}; });
  }
  const T* end = b + k * Vectors * lanes;
  do {
    add_outer_product(
        sums, [&](int i, int) { return splat(a[i * RowStride]); },
        [&](int j) { return load(b + j * lanes); });
    conceal(a += a_step), conceal(b += Vectors * lanes);
  } while (b != end);
  each([](Vec<T>& sum, T* at) { store(at, sum); });
}

// `kernel<rows, vectors>()` for every shape of tile, at `(vectors - 1) * kMostTileRows + rows - 1`.
template <int MostVectors, class Kernel>
constexpr auto list_kernels(Kernel kernel) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    constexpr int most = kMostTileRows;
    return std::array{kernel.template operator()<std::min(I % most + 1, tile_rows(I / most + 1)),
                                                 I / most + 1>()...};
  }(std::make_integer_sequence<int, MostVectors * kMostTileRows>());
}

template <class T, bool Lanewise>
TINYFLUX_INLINE void dispatch(int rows, int columns, const Tile<T>& tile) {
  constexpr int vectors = (Lanewise ? kLanewisePanel<T> : kPanel<T>) / kLanes<T>;
  static constexpr auto kernels = list_kernels<vectors>(
      []<int Rows, int Vectors>() { return microkernel<T, Rows, Vectors, Lanewise>; });
  unsigned whole = unsigned(columns - 1) / kLanes<T>;
  kernels[whole * kMostTileRows + rows - 1](tile, columns - whole * kLanes<T>);
  if (tile.epilogue.activation <= Activation::Relu) return;
  for (int i = 0; i < rows; ++i) {
    activate(tile.epilogue.activation, tile.c + tile.c_rows[i] * tile.c_stride, columns);
  }
}

template <class T, class Function>
void map_in_place(T* values, int64_t count, Function function) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    int64_t part = std::min<int64_t>(kLanes<T>, count - i);
    store(values + i, function(load(values + i, part)), part);
  }
}

// Crosses c one row of tiles at a time, so that those rows of `a` stay in the first-level cache.
// `select(tile, column, width)` points the tile at a panel of b.
template <class T, class Select>
void multiply_panels(int64_t m, int64_t n, int64_t k, Matrix<T> a, T* c, int64_t c_stride,
                     const Epilogue<T>& epilogue, Select select) {
  const int most = tile_rows_for<T>(n);
  int64_t a_rows[kMostTileRows];
  for (int i = 0; i < kMostTileRows; ++i) a_rows[i] = i * a.row_stride;
  Tile<T> tile;
  tile.a_rows = a_rows, tile.a_step = a.column_stride, tile.length = k, tile.c_stride = c_stride;
  for (int64_t i = 0, rows; i < m; i += rows) {
    rows = next_tile_rows(m - i, most);
    tile.a = a.from(i, 0).data;
    for (int64_t j = 0; j < n; j += kPanel<T>) {
      int width = std::min<int64_t>(kPanel<T>, n - j);
      select(tile, j, width);
      tile.c = c + i * c_stride + j;
      tile.epilogue = epilogue.from(i, j);
      multiply_tile(rows, width, tile);
    }
  }
}

}  // namespace

template <class T>
void activate(Activation activation, T* values, int64_t count) {
  switch (activation) {
    case Activation::Identity: return;
    case Activation::Relu:
      return map_in_place(values, count, [](Vec<T> x) { return x < 0 ? 0 : x; });
    case Activation::Tanh: return map_in_place(values, count, [](Vec<T> x) { return tanh(x); });
    case Activation::Sigmoid:
      return map_in_place(values, count, [](Vec<T> x) { return sigmoid(x); });
  }
}

template <class T>
void multiply_tile(int rows, int columns, const Tile<T>& tile) {
  dispatch<T, false>(rows, columns, tile);
}

template <class T>
void multiply_lanes(int rows, int columns, const Tile<T>& tile) {
  dispatch<T, true>(rows, columns, tile);
}

template <class T, int RowStride>
DenseTile<T> dense_tile(int rows, int vectors) {
  static constexpr auto kernels = list_kernels<kTileVectors>(
      []<int Rows, int Vectors>() { return dense_microkernel<T, Rows, Vectors, RowStride>; });
  return kernels[(vectors - 1) * kMostTileRows + rows - 1];
}

template <class T>
void small_gemm(int64_t m, int64_t n, int64_t k, Matrix<T> a, const T* b, int64_t b_stride, T* c,
                int64_t c_stride, const Epilogue<T>& epilogue) {
  multiply_panels(m, n, k, a, c, c_stride, epilogue, [&](Tile<T>& tile, int64_t column, int) {
    tile.b = b + column, tile.b_step = b_stride;
  });
}

template <class T>
void packed_gemm(int64_t m, int64_t n, int64_t k, Matrix<T> a, const T* packed, T* c,
                 int64_t c_stride, const Epilogue<T>& epilogue) {
  multiply_panels(m, n, k, a, c, c_stride, epilogue, [&](Tile<T>& tile, int64_t column, int width) {
    tile.b = packed + column * k, tile.b_step = round_up(width, kLanes<T>), tile.b_padded = true;
  });
}

template <class T>
void copy_matrix(int64_t rows, int64_t columns, Matrix<T> from, T* to, int64_t to_stride) {
  constexpr int lanes = kLanes<T>;
  if (from.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) copy_row(from.from(i, 0).data, columns, to + i * to_stride);
  } else if (from.row_stride == 1 && rows > 1 && columns > 1) {
    for (int64_t j = 0; j < columns; j += lanes) {
      for (int64_t i = 0; i < rows; i += lanes) {
        for (int r = 0; r < lanes; ++r) __builtin_prefetch(to + (i + r) * to_stride + j, 1);
        transpose_block(from.from(i, j).data, from.column_stride, to + i * to_stride + j, to_stride,
                        std::min<int64_t>(lanes, rows - i), std::min<int64_t>(lanes, columns - j));
      }
    }
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[i * to_stride + j] = *from.from(i, j).data;
    }
  }
}

template <class T>
void pack_panels(int64_t k, int64_t n, Matrix<T> b, T* packed) {
  // A row-major b is read a few rows at a time, which the hardware prefetcher can follow.
  const int64_t band = b.column_stride == 1 ? 8 : k;
  for (int64_t p = 0; p < k; p += band) {
    int64_t rows = std::min(band, k - p);
    for (int64_t j = 0; j < n; j += kPanel<T>) {
      int64_t width = std::min<int64_t>(kPanel<T>, n - j), step = round_up(width, kLanes<T>);
      T* to = packed + j * k + p * step;
      if (width < step) {
        for (int64_t i = 1; i <= rows; ++i) store(to + i * step - kLanes<T>, Vec<T>{});
      }
      copy_matrix(rows, width, b.from(p, j), to, step);
    }
  }
}

#define TINYFLUX_INSTANTIATE(T)                                                                  \
  template void activate(Activation, T*, int64_t);                                               \
  template void multiply_tile(int, int, const Tile<T>&);                                         \
  template void multiply_lanes(int, int, const Tile<T>&);                                        \
  template DenseTile<T> dense_tile<T, 1>(int, int);                                              \
  template DenseTile<T> dense_tile<T, kDenseDepth>(int, int);                                    \
  template void small_gemm(int64_t, int64_t, int64_t, Matrix<T>, const T*, int64_t, T*, int64_t, \
                           const Epilogue<T>&);                                                  \
  template void packed_gemm(int64_t, int64_t, int64_t, Matrix<T>, const T*, T*, int64_t,         \
                            const Epilogue<T>&);                                                 \
  template void copy_matrix(int64_t, int64_t, Matrix<T>, T*, int64_t);                           \
  template void pack_panels(int64_t, int64_t, Matrix<T>, T*);
TINYFLUX_INSTANTIATE(float)
TINYFLUX_INSTANTIATE(double)
#undef TINYFLUX_INSTANTIATE

}  // namespace tinyflux::cpu
