// Vectors as wide as the instruction set that this file is being built for.
//
// They are GCC and Clang vector extensions: arithmetic, comparisons and `mask ? a : b` work on
// them directly, and scalars broadcast. Intrinsics appear only for what those cannot express.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define TINYFLUX_INLINE [[gnu::always_inline]] inline

// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define TINYFLUX_UNROLL _Pragma("GCC unroll 64")

namespace tinyflux::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

// The element type of a vector, and the integer vector that its comparisons give.
template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
using Mask = decltype(V{} < V{});

template <class T>
TINYFLUX_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps the sign of -0 and costs nothing.
}

template <class T>
TINYFLUX_INLINE Vec<T> iota() {
  Vec<T> result;
  for (int i = 0; i < kLanes<T>; ++i) result[i] = T(i);
  return result;
}

template <class T>
TINYFLUX_INLINE Vec<T> load(const T* from) {
  Vec<T> result;
  std::memcpy(&result, from, sizeof result);
  return result;
}

template <class T>
TINYFLUX_INLINE void store(T* to, Vec<T> value) {
  std::memcpy(to, &value, sizeof value);
}

// Loads the first `count` lanes, 0 to `kLanes<T>`, and zeroes the rest without touching memory.
template <class T>
TINYFLUX_INLINE Vec<T> load(const T* from, int64_t count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return (Vec<T>)_mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(T) == 8) return (Vec<T>)_mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    auto mask = (__m256i)(iota<int32_t>() < int32_t(count * (sizeof(T) / 4)));
    return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask);
  }
#endif
  if (count == kLanes<T>) return load(from);
  Vec<T> result{};
  if constexpr (kLanes<T> > 4) {
    std::memcpy(&result, from, count * sizeof(T));
  } else {
    for (int i = 0; i < kLanes<T> && i < count; ++i) result[i] = from[i];
  }
  return result;
}

// The lower half of a vector's lanes, or with `Upper` the upper half.
template <bool Upper, class V, int Lanes = sizeof(V) / sizeof(Lane<V>) / 2>
TINYFLUX_INLINE Vec<Lane<V>, Lanes> half_of(V value) {
  Vec<Lane<V>, Lanes> halves[2];
  std::memcpy(halves, &value, sizeof value);
  return halves[Upper];
}

// Stores fewer lanes than the vector has: a half if `count` has that bit, then a quarter, and so
// on.
template <class T, class V>
TINYFLUX_INLINE void store_fewer(T* to, V value, int64_t count) {
  constexpr int half = sizeof(V) / sizeof(T) / 2;
  if constexpr (half == 1) {
    if (count & 1) *to = value[0];
  } else {
    auto rest = half_of<false>(value);
    if (count & half) {
      std::memcpy(to, &rest, sizeof rest);
      to += half, rest = half_of<true>(value);
    }
    store_fewer(to, rest, count);
  }
}

// Stores the first `count` lanes, 0 to `kLanes<T>`.
template <class T>
TINYFLUX_INLINE void store(T* to, Vec<T> value, int64_t count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)value);
  if constexpr (sizeof(T) == 8) return _mm512_mask_storeu_pd(to, (1u << count) - 1, (__m512d)value);
#endif
  // AVX2's masked store is microcoded on AMD processors, and slower there than this.
  if (count == kLanes<T>) [[likely]] {
    return store(to, value);
  }
  store_fewer(to, value, count);
}

// Combines the lanes pairwise with `combine`, which must accept vectors of every narrower width.
template <class V, class Combine>
TINYFLUX_INLINE Lane<V> fold(V value, Combine combine) {
  constexpr int lanes = sizeof(V) / sizeof(Lane<V>);
  if constexpr (lanes == 1) {
    return value[0];
  } else {
    return fold(combine(half_of<false>(value), half_of<true>(value)), combine);
  }
}

template <class V>
TINYFLUX_INLINE Lane<V> sum_lanes(V value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

template <class V>
TINYFLUX_INLINE Lane<V> max_lanes(V value) {
  return fold(value, [](auto a, auto b) { return a > b ? a : b; });
}

// Whether a comparison holds in any lane.
template <class M>
TINYFLUX_INLINE bool any(M mask) {
#if defined(__AVX2__)
  if constexpr (sizeof(M) == 32) return _mm256_movemask_epi8((__m256i)mask);
#endif
  return fold(mask, [](auto a, auto b) { return a | b; });
}

// Applies a scalar function to each lane.
template <class F, class V, class... Vs>
TINYFLUX_INLINE V lanewise(F f, V first, Vs... rest) {
  V result;
  for (int i = 0; i < kLanes<Lane<V>>; ++i) result[i] = f(first[i], rest[i]...);
  return result;
}

}  // namespace tinyflux::cpu
