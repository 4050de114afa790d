// The loop nest that walks several strided operands together.
#pragma once

#include <vector>

#include "core/views.h"

namespace tinyflux {

// One loop: its length, and how many bytes each operand moves in a step.
struct Loop {
  int64_t size = 1;
  Dims steps;
};

using Loops = std::vector<Loop>;  // outermost first

// The fewest loops that visit `shape` with its axes nested in `order`. Operands broadcast to it.
template <class Operands>
Loops make_loops(const Dims& shape, const Dims& order, const Operands& operands) {
  Loops loops;
  for (int64_t axis : order) {
    if (shape[axis] == 1) continue;
    Loop loop{shape[axis], {}};
    for (const Layout& operand : operands) {
      int own = axis - (shape.size() - operand.ndim());
      bool moves = own >= 0 && operand.shape[own] != 1;
      loop.steps.push_back(moves ? operand.strides[own] * itemsize(operand.dtype) : 0);
    }
    bool merges = !loops.empty();
    for (int i = 0; merges && i < loop.steps.size(); ++i) {
      merges = loops.back().steps[i] == loop.steps[i] * loop.size;
    }
    if (merges) {
      loop.size *= loops.back().size;
      loops.pop_back();
    }
    loops.push_back(loop);
  }
  return loops;
}

// Removes and returns the innermost loop, or a loop of one step if there is none.
inline Loop pop_innermost(Loops& loops, int operands) {
  if (loops.empty()) return {1, Dims(operands)};
  Loop loop = loops.back();
  loops.pop_back();
  return loop;
}

inline int64_t iterations(const Loops& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.size;
  return count;
}

// Moves each operand's pointer to iteration `index` of the nest.
inline void advance(const Loops& loops, int64_t index, char** pointers) {
  for (auto loop = loops.rbegin(); index != 0; ++loop) {
    int64_t position = index < loop->size ? index : index % loop->size;
    index = index < loop->size ? 0 : index / loop->size;
    for (int i = 0; i < loop->steps.size(); ++i) pointers[i] += position * loop->steps[i];
  }
}

}  // namespace tinyflux
