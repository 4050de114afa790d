// Loops over rows a vector at a time, with one body for both the whole vectors and the ragged end.
#pragma once

#include <algorithm>

#include "cpu/library.h"
#include "cpu/simd.h"
#include "cpu/transpose.h"

namespace tinyflux::cpu {

// One vector's place in a row. `at.load(row)` and `at.store(row, value)` stay inside the row.
template <class T, bool kWhole>
struct Position {
  int64_t offset;
  int64_t count = kLanes<T>;

  TINYFLUX_INLINE Vec<T> load(const T* row) const {
    return kWhole ? cpu::load(row + offset) : cpu::load(row + offset, count);
  }
  // For a large array that is walked in order. The hardware's prefetcher starts afresh on every
  // page, so by default this asks for the same place on the next one.
  TINYFLUX_INLINE void look_ahead(const T* row, int64_t distance = 4096 / sizeof(T)) const {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(row + offset) + distance * sizeof(T)), 0,
                       2);
  }
  TINYFLUX_INLINE Vec<T> stream(const T* row) const {
    look_ahead(row);
    return load(row);
  }
  TINYFLUX_INLINE void store(T* row, Vec<T> value, bool accumulate = false) const {
    if (accumulate) value += load(row);
    kWhole ? cpu::store(row + offset, value) : cpu::store(row + offset, value, count);
  }
  // `value`, with `fill` in the lanes past the end of the row.
  TINYFLUX_INLINE Vec<T> inside(Vec<T> value, T fill = 0) const {
    return kWhole ? value : iota<T>() < T(count) ? value : splat(fill);
  }
};

// Calls `body(at)` for each vector of a row. Bodies capture by value, or every store would make the
// compiler reload what they refer to.
template <class T, class Body>
[[gnu::flatten]] TINYFLUX_INLINE void sweep(int64_t length, Body body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) body(Position<T, true>{i});
  if (i < length) body(Position<T, false>{i, length - i});
}

// Two sums that are taken in one pass.
template <class T>
struct SumPair {
  Vec<T> first, second;

  TINYFLUX_INLINE void operator+=(const SumPair& other) {
    first += other.first;
    second += other.second;
  }
};

template <class T>
TINYFLUX_INLINE Vec<T> inside(Position<T, false> at, Vec<T> value) {
  return at.inside(value);
}
template <class T>
TINYFLUX_INLINE SumPair<T> inside(Position<T, false> at, SumPair<T> value) {
  return {at.inside(value.first), at.inside(value.second)};
}

// The lane-by-lane sum of `term(at)`, a vector or a `SumPair`, over a row. Adding in short runs
// keeps the rounding error down, and lets the runs overlap in the pipeline.
template <class T, class Term>
[[gnu::flatten]] TINYFLUX_INLINE auto sum_over(int64_t length, Term term) {
  constexpr int64_t kRun = 32 * kLanes<T>;
  const int64_t whole = length & -kLanes<T>;
  decltype(term(Position<T, true>{})) total{};
  for (int64_t i = 0; i < whole;) {
    decltype(total) run{};
    for (int64_t end = std::min(i + kRun, whole); i < end; i += kLanes<T>) {
      run += term(Position<T, true>{i});
    }
    total += run;
  }
  if (Position<T, false> at{whole, length - whole}; at.count) total += inside(at, term(at));
  return total;
}

// Up to `kLanes<T>` rows that are worked on together, so that what is one number per row, such as
// a logarithm or a reciprocal, becomes one vector operation, and short rows share their shuffles.
template <class T>
class RowTotals {
 public:
  // As many rows as stay in the first-level cache from one pass to the next.
  static constexpr int64_t rows_for(int64_t length) {
    return std::clamp<int64_t>(8192 / (length * sizeof(T)), 1, kLanes<T>);
  }

  Vec<T>& operator[](int64_t row) { return rows_[row]; }

  // Lane r is the sum, or the maximum, of the lanes of row r.
  TINYFLUX_INLINE Vec<T> sums() const {
    return combine<kLanes<T> / 2>(rows_, [](auto a, auto b) { return a + b; }, Lanes{});
  }
  TINYFLUX_INLINE Vec<T> maxima() const {
    return combine<kLanes<T> / 2>(rows_, [](auto a, auto b) { return a > b ? a : b; }, Lanes{});
  }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes<T>>;

  // A transposition that halves the number of vectors at each step.
  template <int kHalf, class F, int... I>
  TINYFLUX_INLINE static Vec<T> combine(const Vec<T>* rows, F f, std::integer_sequence<int, I...>) {
    Vec<T> halved[kHalf];
    TINYFLUX_UNROLL for (int i = 0; i < kHalf; ++i) {
      Vec<T> a = rows[i], b = rows[i + kHalf];
      halved[i] = f(shuffle<(I & kHalf ? kLanes<T> + I : I)...>(a, b),
                    shuffle<(I & kHalf ? kLanes<T> + I - kHalf : I + kHalf)...>(a, b));
    }
    if constexpr (kHalf > 1) return combine<kHalf / 2>(halved, f, Lanes{});
    return halved[0];
  }

  Vec<T> rows_[kLanes<T>] = {};
};

// Column sums over many rows are kept in T for this many rows, and then moved into doubles.
inline constexpr int64_t kRowsPerFlush = 64;

template <class T>
[[gnu::noinline]] void flush(T* recent, double* totals, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] += std::exchange(recent[i], 0);
}

}  // namespace tinyflux::cpu
