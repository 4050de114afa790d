// Moving 16-bit floats between memory and a pair of float vectors, in whatever order is cheapest.
#pragma once

#include <array>

#include "core/elements.h"
#include "cpu/simd.h"

namespace tinyflux::cpu {

using Widened = std::array<Vec<float>, 2>;
inline constexpr int kWidenedLanes = 2 * kLanes<float>;

// The even elements and the odd ones, which takes no shuffle.
TINYFLUX_INLINE Widened widen(const BFloat16* from) {
  const auto pairs = Vec<uint32_t>(load(&from->bits));
  return {Vec<float>(pairs << 16), Vec<float>(pairs & 0xFFFF0000)};
}

// A NaN must have nothing in its low 16 bits, as is so of any that arithmetic on `widen`'s makes.
TINYFLUX_INLINE void narrow(BFloat16* to, Widened values) {
  auto round = [](Vec<uint32_t> word) { return word + 0x7FFF + (word >> 16 & 1); };
  const auto even = round(Vec<uint32_t>(values[0])), odd = round(Vec<uint32_t>(values[1]));
  store(&to->bits, Vec<uint16_t>(even >> 16 | (odd & 0xFFFF0000)));
}

// float16 keeps its order, and is here only where the processor converts it.
#if defined(__AVX512F__)
// The masked forms make the same code; GCC 12 warns that the plain ones read an unset vector.
inline constexpr __mmask16 kEveryLane = 0xFFFF;
TINYFLUX_INLINE Widened widen(const Float16* from) {
  auto one = [=](int i) {
    return _mm512_maskz_cvtph_ps(kEveryLane, _mm256_loadu_si256((const __m256i*)from + i));
  };
  return {one(0), one(1)};
}
TINYFLUX_INLINE void narrow(Float16* to, Widened values) {
  for (int i : {0, 1}) {
    _mm256_storeu_si256((__m256i*)to + i,
                        _mm512_maskz_cvtps_ph(kEveryLane, values[i], _MM_FROUND_TO_NEAREST_INT));
  }
}
#elif defined(__AVX2__) && defined(__F16C__)
TINYFLUX_INLINE Widened widen(const Float16* from) {
  auto one = [=](int i) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from + i)); };
  return {one(0), one(1)};
}
TINYFLUX_INLINE void narrow(Float16* to, Widened values) {
  for (int i : {0, 1}) {
    _mm_storeu_si128((__m128i*)to + i, _mm256_cvtps_ph(values[i], _MM_FROUND_TO_NEAREST_INT));
  }
}
#endif

}  // namespace tinyflux::cpu
