// The compiler's passes. Each has a file of its own, which describes it.
#pragma once

#include <functional>

#include "core/compiler/recording.h"

namespace tinyflux::compiler {

void drop_dead_launches(Recording& recording);
void rename_writes(Recording& recording);
void drop_copies(Recording& recording);

// Asks for `consumer` with the expression of `producer`, stored as `dtype`, for some of its inputs.
struct Inlining {
  static constexpr int kProduced = -1;

  const Action *producer, *consumer;
  DType dtype;
  // For each input of the consumer, its new position; or `kProduced`, and then the new position of
  // each input of the producer.
  std::vector<int> wiring;

  auto operator<=>(const Inlining&) const = default;
};

// `combine` gives null to decline.
void fuse_maps(Recording& recording, const std::function<const Action*(const Inlining&)>& combine);

struct MemoryPlan {
  static constexpr int64_t kElsewhere = -1;

  std::vector<int64_t> offsets;      // by buffer, in bytes
  std::map<Device*, int64_t> sizes;  // of each arena
};

MemoryPlan plan_memory(const Recording& recording);

}  // namespace tinyflux::compiler
