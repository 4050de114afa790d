// Drops launches whose writes nothing reads.
#include "core/compiler/passes.h"
#include "core/compiler/regions.h"

namespace tinyflux::compiler {

void drop_dead_launches(Recording& recording) {
  const std::vector<Buffer>& buffers = recording.buffers;
  std::vector<Regions> needed(buffers.size());  // going backwards, what is yet to be read
  std::vector<int> overwritten;  // the caller's buffers, of which an error would expose more
  auto need_all_of = [&](int buffer) { needed[buffer].assign({0, buffers[buffer].size}); };
  for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
    if (!buffers[buffer].is_temporary()) need_all_of(buffer);
  }

  for (auto step = recording.steps.rbegin(); step != recording.steps.rend(); ++step) {
    auto& [action, operands] = *step;
    const bool can_fail = recording.can_fail(*step);
    bool matters = can_fail;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value& x = operands[i];
      matters |= x.is_view() && writes(action->access(i)) && needed[x.buffer].overlap(x.span());
    }
    if (!matters) {
      action = nullptr;
      continue;
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value& x = operands[i];
      if (!x.is_view() || reads(action->access(i)) || !x.is_solid()) continue;
      needed[x.buffer].erase(x.span());
      if (buffers[x.buffer].origin == Origin::Outside) overwritten.push_back(x.buffer);
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value& x = operands[i];
      if (x.is_view() && reads(action->access(i))) needed[x.buffer].assign(x.span());
    }
    if (!can_fail) continue;
    for (int buffer : overwritten) need_all_of(buffer);
    overwritten.clear();
  }
  recording.remove_dropped_steps();
}

}  // namespace tinyflux::compiler
