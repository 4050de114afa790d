#include "cuda/geometry.h"

namespace tinyflux::cuda {

Loops element_loops(const Dims& shape, const Dims& order, const std::vector<Layout>& operands) {
  Loops loops = make_loops(shape, order, operands);
  for (Loop& loop : loops) {
    for (int i = 0; i < loop.steps.size(); ++i) loop.steps[i] /= itemsize(operands[i].dtype);
  }
  return loops;
}

Loop loop_over_packs(const Loop& inner, int64_t pack) {
  Loop loop{ceil_div(inner.size, pack), inner.steps};
  loop.steps.push_back(1);
  for (int64_t& step : loop.steps) step *= pack;
  return loop;
}

Parameters nest(const Loops& loops, int operands, int64_t capacity) {
  std::vector<int64_t> sizes(capacity), steps(capacity * operands);
  for (size_t i = 0; i < loops.size(); ++i) {
    const Loop& loop = loops.rbegin()[i];
    sizes[i] = loop.size;
    std::ranges::copy(loop.steps, &steps[i * operands]);
  }
  return Parameters(iterations(loops), loops.size(), sizes, steps);
}

Teams::Teams(int64_t items, int64_t steps, bool adjacent_steps) {
  auto power_of_two = [](int64_t count, int64_t most) {
    return int64_t(std::bit_ceil(uint64_t(std::min(count, most))));
  };
  // A team grows past a warp only when that leaves each member several steps.
  width = adjacent_steps ? std::max(power_of_two(steps, 32), power_of_two(steps / 4, kThreads))
                         : power_of_two(steps / 4, kThreads / power_of_two(items, 32));
  stride = adjacent_steps ? 1 : kThreads / width;
  grid = {ceil_div(items, kThreads / width)};
}

Lines::Lines(const AroundAxis& memory, int64_t pack) {
  const int64_t count = memory.outer * memory.inner;
  const Teams teams(count, ceil_div(memory.length, pack), memory.inner == 1);
  grid = teams.grid;
  parameters = Parameters(count, memory.length, memory.inner, teams.parameters());
}

}  // namespace tinyflux::cuda
