// Random numbers that are the same, bit for bit, on every device.
//
// The generator is Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3",
// 2011). Its key is the seed, and its counter is the block's number within the draw followed by the
// draw's number. A block is 128 bits: four 32-bit words, or two 64-bit words, low bits first.
//
// This file includes nothing, so that NVRTC can compile it. `M` supplies the arithmetic, for one
// block or for a vector of them:
//
//   M::Bits, M::Real     64-bit unsigned integers, and doubles
//   M::widening(a, b)    the 64-bit product of the low 32 bits of `a` and the constant `b`
//   M::product(a, b)     a rounded product, which is never fused with an addition
//   M::sqrt(a)
//   M::real(bits), M::bits(real)   the same bits as the other type
#pragma once

#if defined(__CUDACC__)
#define TINYFLUX_PORTABLE __device__ __forceinline__
#define TINYFLUX_UNROLLED _Pragma("unroll")
#else
#define TINYFLUX_PORTABLE [[gnu::always_inline]] inline
#define TINYFLUX_UNROLLED _Pragma("GCC unroll 16")
#endif

namespace tinyflux::philox {

using Word = unsigned long long;

template <class Value>
struct Pair {
  Value first, second;
};

template <class M>
TINYFLUX_PORTABLE Pair<typename M::Bits> block(Word seed, Word draw, typename M::Bits number) {
  using Bits = typename M::Bits;
  // Only the low halves matter, so the high ones are left to hold what they may.
  Bits c0 = number, c1 = number >> 32, c2 = Bits{} + draw, c3 = Bits{} + (draw >> 32);
  Word k0 = seed, k1 = seed >> 32;
  TINYFLUX_UNROLLED for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    Bits p0 = M::widening(c0, 0xD2511F53), p1 = M::widening(c2, 0xCD9E8D57);
    c0 = (p1 >> 32) ^ c1 ^ k0;
    c1 = p1;
    c2 = (p0 >> 32) ^ c3 ^ k1;
    c3 = p0;
  }
  return {(c0 & 0xFFFFFFFF) | c1 << 32, (c2 & 0xFFFFFFFF) | c3 << 32};
}

// Two independent standard normal numbers, by the Box-Muller transform. Each library rounds its
// logarithms and sines in its own way, so these are Taylor series in plain IEEE arithmetic.
template <class M>
TINYFLUX_PORTABLE Pair<typename M::Real> normals(Pair<typename M::Bits> block) {
  using Bits = typename M::Bits;
  using Real = typename M::Real;
  constexpr Word one = 0x3FFull << 52, root_half = 0x3FE6A09E667F3BCD, two_to_52 = 0x433ull << 52;

  // A number in (0, 1] as m / 2^n, with m near 1. Then log(m) = 2 atanh(s).
  Bits u = M::bits(2.0 - M::real(block.first >> 12 | one)) + (one - root_half);
  Real n = (4503599627370496.0 + 1023) - M::real(u >> 52 | two_to_52);
  Real m = M::real((u << 12 >> 12) + root_half);
  Real s = (m - 1.0) / (m + 1.0), s2 = M::product(s, s), series = Real{} + 4.0 / 19;
  TINYFLUX_UNROLLED for (int k = 17; k > 0; k -= 2) series = M::product(series, s2) + 4.0 / k;
  Real radius = M::sqrt(M::product(n, Real{} + 1.3862943611198906) - M::product(series, s));

  // An angle within an eighth of a turn of zero. Two spare bits reflect it around the circle.
  Real angle = M::product(M::real(block.second >> 12 | one) - 1.5, Real{} + 1.5707963267948966);
  Real a2 = M::product(angle, angle), sine{}, cosine{};
  double factorial = 20922789888000;  // 16!
  TINYFLUX_UNROLLED for (int k = 16; k >= 0; k -= 2) {
    sine = 1 / (factorial * (k + 1)) - M::product(sine, a2);
    cosine = 1 / factorial - M::product(cosine, a2);
    if (k) factorial /= k * (k - 1);
  }
  Bits x = M::bits(M::product(radius, cosine));
  Bits y = M::bits(M::product(radius, M::product(sine, angle)));
  Bits change = ((x ^ y) & -(block.second & 1)) ^ (block.second >> 1 << 63);
  return {M::real(x ^ change), M::real(y ^ change)};
}

}  // namespace tinyflux::philox
