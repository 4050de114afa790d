// Places temporaries in one arena for each device, reusing memory after each one's last use.
#include <set>

#include "core/compiler/passes.h"

namespace tinyflux::compiler {
namespace {

class Arena {
 public:
  // The start of the smallest gap that fits, or else of more room at the end.
  int64_t take(int64_t bytes) {
    if (auto best = by_size_.lower_bound({bytes, 0}); best != by_size_.end()) {
      auto [room, begin] = *best;
      remove_gap(begin);
      if (room > bytes) add_gap(begin + bytes, room - bytes);
      return begin;
    }
    const int64_t begin = take_gap_before(size);
    size = begin + bytes;
    return begin;
  }

  void give_back(int64_t begin, int64_t bytes) {
    int64_t end = begin + bytes;
    if (gaps_.contains(end)) end += remove_gap(end);
    begin = take_gap_before(begin);
    add_gap(begin, end - begin);
  }

  int64_t size = 0;

 private:
  void add_gap(int64_t begin, int64_t bytes) {
    gaps_.emplace(begin, bytes);
    by_size_.emplace(bytes, begin);
  }

  int64_t remove_gap(int64_t begin) {
    const int64_t bytes = gaps_.extract(begin).mapped();
    by_size_.erase({bytes, begin});
    return bytes;
  }

  // The start of the gap that ends at `end`, or `end` if none does.
  int64_t take_gap_before(int64_t end) {
    auto after = gaps_.lower_bound(end);
    if (after == gaps_.begin()) return end;
    auto [begin, bytes] = *std::prev(after);
    return begin + bytes == end ? end - remove_gap(begin) : end;
  }

  std::map<int64_t, int64_t> gaps_;  // never adjacent
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

int64_t room_for(const Buffer& buffer) {
  const int64_t alignment = buffer.device == &cpu_device() ? 64 : 256;
  const int64_t bytes = std::max<int64_t>(buffer.size * itemsize(buffer.dtype), 1);
  return (bytes + alignment - 1) / alignment * alignment;
}

}  // namespace

MemoryPlan plan_memory(const Recording& recording) {
  const std::vector<Buffer>& buffers = recording.buffers;
  std::vector<int64_t> uses_left(buffers.size());
  std::vector<bool> python_sees(buffers.size());  // and so needs a storage for
  for (const Step& step : recording.steps) {
    for (const Value& x : step.operands) {
      if (!x.is_view()) continue;
      ++uses_left[x.buffer];
      if (step.action->is_host()) python_sees[x.buffer] = true;
    }
  }
  auto is_planned = [&](const Value& x) {
    return x.is_view() && buffers[x.buffer].is_temporary() && !python_sees[x.buffer];
  };

  MemoryPlan plan{std::vector(buffers.size(), MemoryPlan::kElsewhere)};
  std::map<Device*, Arena> arenas;
  for (const Step& step : recording.steps) {
    // A step's outputs are placed before its inputs are freed, so that the two never overlap.
    for (const Value& x : step.operands) {
      if (!is_planned(x) || plan.offsets[x.buffer] != MemoryPlan::kElsewhere) continue;
      plan.offsets[x.buffer] = arenas[buffers[x.buffer].device].take(room_for(buffers[x.buffer]));
    }
    for (const Value& x : step.operands) {
      if (!is_planned(x) || --uses_left[x.buffer]) continue;
      const Buffer& buffer = buffers[x.buffer];
      arenas[buffer.device].give_back(plan.offsets[x.buffer], room_for(buffer));
    }
  }
  for (const auto& [device, arena] : arenas) plan.sizes[device] = arena.size;
  return plan;
}

}  // namespace tinyflux::compiler
