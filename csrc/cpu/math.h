// Elementary functions of float and double vectors.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "cpu/simd.h"

namespace tinyflux::cpu {

#define TINYFLUX_FROM_LIBM(name)                                            \
  template <class V, class... Vs>                                           \
  inline V name(V a, Vs... rest) {                                          \
    return lanewise([](auto... x) { return std::name(x...); }, a, rest...); \
  }
TINYFLUX_FROM_LIBM(exp)
TINYFLUX_FROM_LIBM(expm1)
TINYFLUX_FROM_LIBM(log)
TINYFLUX_FROM_LIBM(log1p)
TINYFLUX_FROM_LIBM(log2)
TINYFLUX_FROM_LIBM(log10)
TINYFLUX_FROM_LIBM(tanh)
TINYFLUX_FROM_LIBM(erf)
TINYFLUX_FROM_LIBM(erfc)
TINYFLUX_FROM_LIBM(sqrt)
TINYFLUX_FROM_LIBM(sin)
TINYFLUX_FROM_LIBM(cos)
TINYFLUX_FROM_LIBM(tan)
TINYFLUX_FROM_LIBM(asin)
TINYFLUX_FROM_LIBM(acos)
TINYFLUX_FROM_LIBM(atan)
TINYFLUX_FROM_LIBM(sinh)
TINYFLUX_FROM_LIBM(cosh)
TINYFLUX_FROM_LIBM(asinh)
TINYFLUX_FROM_LIBM(acosh)
TINYFLUX_FROM_LIBM(atanh)
TINYFLUX_FROM_LIBM(floor)
TINYFLUX_FROM_LIBM(ceil)
TINYFLUX_FROM_LIBM(trunc)
TINYFLUX_FROM_LIBM(rint)
TINYFLUX_FROM_LIBM(fabs)
TINYFLUX_FROM_LIBM(pow)
TINYFLUX_FROM_LIBM(atan2)
TINYFLUX_FROM_LIBM(hypot)
TINYFLUX_FROM_LIBM(fmod)
TINYFLUX_FROM_LIBM(copysign)
TINYFLUX_FROM_LIBM(nextafter)
#undef TINYFLUX_FROM_LIBM

template <class V>
TINYFLUX_INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

// The standard normal distribution's cumulative probability and density.
template <class V>
TINYFLUX_INLINE V normal_cdf(V x) {
  return Lane<V>(0.5) * erfc(x * Lane<V>(-0.7071067811865476));
}
template <class V>
TINYFLUX_INLINE V normal_pdf(V x) {
  return Lane<V>(0.3989422804014327) * exp(Lane<V>(-0.5) * x * x);
}

}  // namespace tinyflux::cpu
