// How work is laid over threads: the host's side of kernels/threads.cuh.
#pragma once

#include "core/loops.h"
#include "cuda/schedule.h"

namespace tinyflux::cuda {

inline constexpr int64_t kThreads = 256;  // in every block

inline Grid one_thread_each(int64_t items) { return {ceil_div(items, kThreads)}; }

// How many elements of `dtype` a thread moves at once.
constexpr int64_t pack_size(DType dtype) { return std::min<int64_t>(16 / itemsize(dtype), 8); }

// The loops over `shape`, with their steps in elements.
Loops element_loops(const Dims& shape, const Dims& order, const std::vector<Layout>& operands);

// The loop over the packs of `inner`. It has one more operand: how far along `inner` a pack starts.
Loop loop_over_packs(const Loop& inner, int64_t pack);

// How many loops a kernel must have room for. Most nests get the same, and so share compiled code.
inline int64_t nest_capacity(size_t rank) { return std::max<size_t>(rank, 5); }

// A `Nest<operands, capacity>`. Operands that a loop does not mention stand still in it.
Parameters nest(const Loops& loops, int operands, int64_t capacity);

struct Teams {
  // For `items` that each take `steps`. Neighbouring threads should touch neighbouring memory, so
  // they share an item if its steps are adjacent, and otherwise take one each.
  Teams(int64_t items, int64_t steps, bool adjacent_steps);

  Parameters parameters() const { return Parameters(width, stride); }

  int64_t width, stride;
  Grid grid;
};

// The lines along one axis of a dense array, as in kernels/lines.cuh.
struct Lines {
  Lines(const Layout& x, int axis) : Lines(AroundAxis(x, axis), pack_size(x.dtype)) {}

  Grid grid;
  Parameters parameters;

 private:
  Lines(const AroundAxis& memory, int64_t pack);
};

}  // namespace tinyflux::cuda
