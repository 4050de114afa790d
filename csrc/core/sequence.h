// A run of prepared launches on one device: what a compiled call replays.
#pragma once

#include <span>

#include "core/kernel.h"

namespace tinyflux {

// Addresses are relative to a table of bases, which each call supplies afresh.
struct Sequence {
  using Bases = std::span<char* const>;

  struct Address {
    int64_t base;
    int64_t offset;  // in bytes

    void* in(Bases bases) const { return bases[base] + offset; }
  };

  struct Step {
    std::shared_ptr<const Plan> plan;
    std::span<const Address> operands;  // in memory of the owner's, one step's after another's
  };

  std::vector<Step> steps;
  Address workspace;  // enough for any of the steps

  // For whatever a device keeps from one replay of this sequence to the next, such as a graph.
  // Several threads may replay at once.
  mutable std::shared_ptr<void> device_state;
};

}  // namespace tinyflux
