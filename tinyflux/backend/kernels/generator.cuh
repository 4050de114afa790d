// Philox, as csrc/core/philox.h defines it for every device.
#pragma once

#include "elements.cuh"
#include "philox.h"

namespace philox = tinyflux::philox;

struct Arithmetic {
  using Bits = u64;
  using Real = double;

  DEVICE static u64 widening(u64 a, unsigned b) { return u64(unsigned(a)) * b; }
  DEVICE static double product(double a, double b) { return __dmul_rn(a, b); }
  DEVICE static double sqrt(double a) { return ::sqrt(a); }
  DEVICE static double real(u64 a) { return __longlong_as_double(a); }
  DEVICE static u64 bits(double a) { return __double_as_longlong(a); }
};

// Word `i` of a block that is cut into four.
DEVICE unsigned quarter(philox::Pair<u64> block, int i) {
  return (i < 2 ? block.first : block.second) >> i % 2 * 32;
}

DEVICE bool succeeds(unsigned word, double probability) {
  return word >> 1 < llround(probability * 0x1p31);
}
