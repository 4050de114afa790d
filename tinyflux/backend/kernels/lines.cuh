// A dense array as lines along one axis, one team to a line. The host defines the element type T.
#pragma once

#include "threads.cuh"

using Real = Wide<T>;
constexpr int kPack = 16 / sizeof(T);
using Lanes = Pack<Real, kPack>;

struct Lines {
  i64 count, length, step;
  Teams teams;
};

// A team with no line gets one of length zero, because it must still take part in folds.
struct Line {
  i64 number, start, length, step;
  Teams team;

  DEVICE explicit Line(Lines lines)
      : number(lines.teams.item()), step(lines.step), team(lines.teams) {
    i64 outer = number;
    const i64 inner = take(outer, step);
    start = outer * lines.length * step + inner;
    length = number < lines.count ? lines.length : 0;
  }

  DEVICE bool leads() const { return length > 0 && team.member() == 0; }

  // A pack of this line, in any of the arrays.
  struct Place {
    i64 along, offset, count, step;

    DEVICE Lanes read(const T* array) const {
      return load<Real, kPack>(array + offset, count, step);
    }
    DEVICE void write(T* array, const Lanes& values, bool accumulate = false) const {
      deliver(array + offset, values, accumulate, count, step);
    }
    // From a vector that all lines share, or `otherwise` if there is none.
    template <class S>
    DEVICE Lanes common(const S* vector, Real otherwise) const {
      return vector ? load<Real, kPack>(vector + along, count) : splat<Real, kPack>(otherwise);
    }
    // `term(lane)` for each lane.
    template <class Term>
    DEVICE Lanes each(Term term) const {
      Lanes values;
      UNROLL for (int i = 0; i < kPack; ++i) values[i] = term(i);
      return values;
    }
    // The sum of `term(lane)` over the lanes that lie within the line.
    template <class Term>
    DEVICE Real total(Term term) const {
      Real sum = 0;
      UNROLL for (int i = 0; i < kPack; ++i) sum += i < count ? term(i) : Real(0);
      return sum;
    }
  };

  // Calls `body(place)` for this thread's share of the line.
  template <class Body>
  DEVICE void sweep(Body body) const {
    for (i64 along = team.member() * kPack; along < length; along += team.width * kPack) {
      body(Place{along, start + along * step, length - along, step});
    }
  }

  // The sum of `part(place)` over the whole line. The whole block must call it.
  template <class Part>
  DEVICE Real sum(Part part) const {
    Real own = 0;
    sweep([&](Place at) { own += part(at); });
    return team.sum(own);
  }
};

using Place = Line::Place;

struct Normalizer {
  Real maximum;
  Real sum;  // of exp(x - maximum), so NaN if the line holds a NaN or no finite maximum
};

// In one pass: each thread rescales its sum whenever its maximum rises.
DEVICE Normalizer find_normalizer(const Line& line, const T* x) {
  Real maximum = -infinity<Real>(), sum = 0;
  line.sweep([&](Place at) {
    const Lanes values = at.read(x);
    const Real before = maximum;
    UNROLL for (int i = 0; i < kPack; ++i) {
      if (i < at.count) maximum = larger(maximum, values[i]);
    }
    const Real shift = maximum == -infinity<Real>() ? 0 : maximum;
    sum = sum * exp(before - shift) + at.total([&](int i) { return exp(values[i] - shift); });
  });
  const Real overall = line.team.maximum(maximum);
  return {overall, line.team.sum(sum * exp(maximum - overall))};
}
