#include "cpu/tiles.h"

#include <algorithm>
#include <utility>

#include "core/elements.h"
#include "cpu/simd.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace tinyflux::cpu {
namespace {

template <class To, class From>
TINYFLUX_INLINE To convert(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return To(std::min<int>(value.byte, 1));  // Going through `bool` would not be vectorised.
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // C++ leaves a value out of range undefined; this is what NumPy gives on x86.
    return To(value >= From(-0x1p63) && value < From(0x1p63) ? int64_t(value) : INT64_MIN);
  } else if constexpr (std::is_integral_v<To> && !std::is_arithmetic_v<From>) {
    return convert<To>(float(value));
  } else {
    return To(value);
  }
}

// Converts as many leading elements as the processor has an instruction for, and counts them.
template <class To, class From>
TINYFLUX_INLINE int64_t convert_in_hardware(To* out, const From* in, int64_t count) {
  int64_t c = 0;
#if defined(__F16C__)
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, Float16>) {
    for (; c + 8 <= count; c += 8) {
      _mm256_storeu_ps(out + c, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(in + c))));
    }
  } else if constexpr (std::is_same_v<To, Float16> && std::is_same_v<From, float>) {
    for (; c + 8 <= count; c += 8) {
      _mm_storeu_si128((__m128i*)(out + c),
                       _mm256_cvtps_ph(_mm256_loadu_ps(in + c), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  return c;
}

// Mixed types come here, and so does any tile whose rows are not contiguous.
template <class To, class From>
void copy_tile(char* to, Pitch to_pitch, const char* from, Pitch from_pitch, Tile tile) {
  if (to_pitch.row == tile.columns * to_pitch.column &&
      from_pitch.row == tile.columns * from_pitch.column) {
    tile = {1, tile.size()};
  }
  bool dense = to_pitch.column == sizeof(To) && from_pitch.column == sizeof(From);
  for (int64_t r = 0; r < tile.rows; ++r, to += to_pitch.row, from += from_pitch.row) {
    if (dense) {
      To* __restrict out = reinterpret_cast<To*>(to);
      const From* __restrict in = reinterpret_cast<const From*>(from);
      for (int64_t c = convert_in_hardware(out, in, tile.columns); c < tile.columns; ++c) {
        out[c] = convert<To>(in[c]);
      }
      continue;
    }
#pragma GCC unroll 4
    for (int64_t c = 0; c < tile.columns; ++c) {
      *reinterpret_cast<To*>(to + c * to_pitch.column) =
          convert<To>(*reinterpret_cast<const From*>(from + c * from_pitch.column));
    }
  }
}

// Interleaving the two halves of a square of vectors, log2(lanes) times, transposes it.
template <class T, int... I>
TINYFLUX_INLINE void transpose(Vec<T> (&square)[kLanes<T>], std::integer_sequence<int, I...>) {
  constexpr int n = kLanes<T>;
#pragma GCC unroll 4
  for (int round = 1; round < n; round *= 2) {
    Vec<T> next[n];
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; ++i) {
      Vec<T> a = square[i], b = square[i + n / 2];
      next[2 * i] = __builtin_shufflevector(a, b, (I / 2 + I % 2 * n)...);
      next[2 * i + 1] = __builtin_shufflevector(a, b, (n / 2 + I / 2 + I % 2 * n)...);
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) square[i] = next[i];
  }
}

template <class T>
void load_transposed(T* buffer, const char* memory, int64_t column_pitch, Tile tile) {
  constexpr int n = kLanes<T>;
  for (int64_t c = 0; c < tile.columns; c += n) {
    for (int64_t r = 0; r < tile.rows; r += n) {
      int64_t rows = std::min<int64_t>(n, tile.rows - r);
      int64_t columns = std::min<int64_t>(n, tile.columns - c);
      Vec<T> square[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) {
        const char* column = memory + (c + std::min<int64_t>(i, columns - 1)) * column_pitch;
        square[i] = load(reinterpret_cast<const T*>(column) + r, rows);
      }
      transpose<T>(square, std::make_integer_sequence<int, n>{});
      for (int i = 0; i < rows; ++i) store(buffer + (r + i) * tile.columns + c, square[i], columns);
    }
  }
}

// Rows that are contiguous, or one value repeated, are often short: no call to memcpy per row.
template <class T, class Read>
TINYFLUX_INLINE void fill_row(T* to, int64_t count, Read read) {
  int64_t c = 0;
  for (; c + kLanes<T> <= count; c += kLanes<T>) store(to + c, read(c, kLanes<T>));
  if (c < count) store(to + c, read(c, count - c), count - c);
}

template <class T>
TINYFLUX_INLINE void copy_row(T* to, const T* from, int64_t count) {
  if (sizeof(T) == 1) return void(std::memmove(to, from, count));
  fill_row(to, count, [&](int64_t c, int64_t n) {
    return n == kLanes<T> ? load(from + c) : load(from + c, n);
  });
}

// With the step a constant, the compiler loads whole vectors and shuffles them.
template <int Step, class T>
void load_stepped(T* __restrict buffer, const char* memory, int64_t row_pitch, Tile tile) {
  for (int64_t r = 0; r < tile.rows; ++r, buffer += tile.columns) {
    const T* __restrict row = reinterpret_cast<const T*>(memory + r * row_pitch);
    for (int64_t c = 0; c < tile.columns; ++c) buffer[c] = row[c * Step];
  }
}

template <class T, class Stored>
void load_tile(T* buffer, const char* memory, Pitch pitch, Tile tile) {
  if (pitch.column == 0) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      Vec<T> value = splat(convert<T>(*reinterpret_cast<const Stored*>(memory + r * pitch.row)));
      fill_row(buffer + r * tile.columns, tile.columns, [&](int64_t, int64_t) { return value; });
    }
    return;
  }
  if constexpr (std::is_same_v<T, Stored>) {
    if (pitch.column == sizeof(T)) {
      for (int64_t r = 0; r < tile.rows; ++r, memory += pitch.row) {
        copy_row(buffer + r * tile.columns, reinterpret_cast<const T*>(memory), tile.columns);
      }
      return;
    }
  }
  if constexpr (std::is_same_v<T, Stored> && sizeof(T) >= 4) {
    switch (tile.columns < 2 * kLanes<T> ? 0 : pitch.column / int64_t{sizeof(T)}) {
      case -1: return load_stepped<-1>(buffer, memory, pitch.row, tile);
      case 2: return load_stepped<2>(buffer, memory, pitch.row, tile);
      case 3: return load_stepped<3>(buffer, memory, pitch.row, tile);
      case 4: return load_stepped<4>(buffer, memory, pitch.row, tile);
    }
    if (pitch.row == sizeof(T) && 2 * std::min(tile.rows, tile.columns) >= kLanes<T>) {
      return load_transposed(buffer, memory, pitch.column, tile);
    }
  }
  Pitch dense{tile.columns * int64_t{sizeof(T)}, sizeof(T)};
  copy_tile<T, Stored>(reinterpret_cast<char*>(buffer), dense, memory, pitch, tile);
}

template <class T, class Stored>
void store_tile(const T* buffer, char* memory, Pitch pitch, Tile tile) {
  if (std::is_same_v<T, Stored> && pitch.column == sizeof(T)) {
    for (int64_t r = 0; r < tile.rows; ++r, memory += pitch.row) {
      copy_row(reinterpret_cast<T*>(memory), buffer + r * tile.columns, tile.columns);
    }
    return;
  }
  Pitch dense{tile.columns * int64_t{sizeof(T)}, sizeof(T)};
  copy_tile<Stored, T>(memory, pitch, reinterpret_cast<const char*>(buffer), dense, tile);
}

}  // namespace

template <class T>
TileAccess<T> TileAccess<T>::of(DType dtype) {
  return visit_dtype(dtype, []<class Stored>(Stored) {
    constexpr bool is_integer = std::is_integral_v<Stored> || std::is_same_v<Stored, Bool>;
    if constexpr (is_integer || std::is_floating_point_v<T> || sizeof(T) == 8) {
      return TileAccess{load_tile<T, Stored>, store_tile<T, Stored>};
    } else {
      return TileAccess{};
    }
  });
}

template struct TileAccess<float>;
template struct TileAccess<double>;
template struct TileAccess<int64_t>;
template struct TileAccess<int32_t>;
template struct TileAccess<uint8_t>;

void stream(char* to, const char* from, int64_t bytes) {
#if defined(__SSE2__)
  int64_t head = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(to, from, head);
  for (to += head, from += head, bytes -= head; bytes >= 64; to += 64, from += 64, bytes -= 64) {
#if defined(__AVX512F__)
    _mm512_stream_si512((__m512i*)to, _mm512_loadu_si512(from));
#else
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128((__m128i*)to + i, _mm_loadu_si128((const __m128i*)from + i));
    }
#endif
  }
#endif
  std::memcpy(to, from, bytes);
}

void end_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace tinyflux::cpu
