// The two passes over rows of scores that softmax and cross-entropy begin with.
#pragma once

#include "cpu/math.h"
#include "cpu/sweep.h"

namespace tinyflux::cpu {

// Lane r is about row r.
template <class T>
struct Normalizers {
  Vec<T> maxima;
  Vec<T> sums;  // of exp(x - maximum), so NaN if the row holds a NaN or no finite maximum
};

// For `count` adjacent rows, at most `kLanes<T>`. Any `exponentials` get exp(x - maximum).
template <class T>
Normalizers<T> find_normalizers(const T* x, int64_t count, int64_t length, T* exponentials,
                                RowTotals<T>& totals) {
  constexpr T lowest = -std::numeric_limits<T>::infinity();
  for (int64_t r = 0; r < count; ++r) {
    // Two running maxima take turns, which halves the chain of dependent instructions.
    Vec<T> one = splat(lowest), other = one;
    sweep<T>(length, [&, row = x + r * length](auto at) {
      Vec<T> value = at.inside(at.load(row), lowest);
      one = std::exchange(other, value > one ? value : one);
    });
    totals[r] = one > other ? one : other;
  }
  const Vec<T> maxima = totals.maxima();
  for (int64_t r = 0; r < count; ++r) {
    totals[r] = sum_over<T>(length, [=, maximum = maxima[r]](auto at) {
      at.look_ahead(x + r * length, count * length);  // Memory is idle during this pass.
      Vec<T> value = exp(at.inside(at.load(x + r * length) - maximum));
      if (exponentials) at.store(exponentials + r * length, value);
      return value;
    });
  }
  return {maxima, totals.sums()};
}

}  // namespace tinyflux::cpu
