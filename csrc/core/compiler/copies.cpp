// Drops copies to and from temporaries, by putting the temporary where the other side is.
//
// Only copies between equal layouts go, so every other launch keeps its plan, and its bits.
#include "core/compiler/passes.h"

namespace tinyflux::compiler {
namespace {

bool is_plain_copy(const Step& step) {
  if (!step.action->copies || !step.operands[1].is_view()) return false;
  const Form &target = *step.operands[0].form, &source = *step.operands[1].form;
  // Computing in a narrower type, or in a float for an integer, is a fused pair of casts.
  const DType compute = step.action->compute;
  const bool is_exact =
      is_float(compute) == is_float(target.dtype) && itemsize(compute) >= itemsize(target.dtype);
  return is_exact && source.dtype == target.dtype && source.count && source.same_addressing(target);
}

// One sweep. A temporary that moves is a guest, and the buffer that it then lies in is its host.
class Copies {
 public:
  explicit Copies(Recording& recording)
      : recording_(recording),
        reads_(recording, reads),
        writes_(recording, writes),
        states_(recording.buffers.size()) {}

  bool run() {
    bool dropped = false;
    for (int64_t time = 0; time < std::ssize(recording_.steps); ++time) {
      Step& step = recording_.steps[time];
      if (recording_.can_fail(step)) last_failure_ = time;
      if (!is_plain_copy(step) || !merge(step.operands[0], step.operands[1], time)) continue;
      step = {};
      dropped = true;
    }
    recording_.remove_dropped_steps();
    for (Step& step : recording_.steps) {
      for (Value& x : step.operands) x = where_it_lies(x);
    }
    return dropped;
  }

 private:
  // The indexes know nothing of guests, so this has what they miss.
  struct State {
    int host = -1;
    int64_t distance = 0;
    bool is_host = false;
    bool is_read_late = false;
    Span written_early;
    int64_t until = -1;  // the last read of a guest that is written early
  };

  Value where_it_lies(const Value& x) const {
    if (!x.is_view() || states_[x.buffer].host < 0) return x;
    return x.moved(states_[x.buffer].host, states_[x.buffer].distance);
  }

  bool merge(const Value& target, const Value& copied, int64_t time) {
    const Value source = where_it_lies(copied);
    State &to = states_[target.buffer], &from = states_[source.buffer];
    if (to.host >= 0 || source.buffer == target.buffer) return false;
    if (can_move(target) && can_read_in_place(source, target, time)) {
      from.is_read_late = true;
      move(target, source);
    } else if (can_move(source) && can_write_in_place(source, target, time)) {
      to.written_early = hull(to.written_early, target.span());
      to.until = std::max(to.until, reads_.of(source.buffer).back().time);
      move(source, target);
    } else {
      return false;
    }
    return true;
  }

  void move(const Value& guest, const Value& host) {
    states_[guest.buffer].host = host.buffer;
    states_[guest.buffer].distance = host.offset - guest.offset;
    states_[host.buffer].is_host = true;
  }

  bool can_move(const Value& x) const {
    const Buffer& buffer = recording_.buffers[x.buffer];
    return buffer.is_temporary() && buffer.is_covered_by(x) && !states_[x.buffer].is_host &&
           writes_.of(x.buffer).size() == 1;
  }

  // Whether those who read the copy could read its source instead.
  bool can_read_in_place(const Value& source, const Value& target, int64_t time) const {
    auto readers = reads_.of(target.buffer);
    return !readers.empty() && states_[source.buffer].until < 0 &&
           !writes_.touch(source, time, readers.back().time);
  }

  // Whether what makes the source could write to the copy instead.
  bool can_write_in_place(const Value& source, const Value& target, int64_t time) const {
    const int64_t made = writes_.of(source.buffer).front().time;
    const int64_t last_read = reads_.of(source.buffer).back().time;
    const State& state = states_[target.buffer];
    return !state.is_read_late && last_failure_ < made && made < time &&
           !(made <= state.until && overlap(state.written_early, target.span())) &&
           !reads_.touch(target, made - 1, time) && !writes_.touch(target, made - 1, time - 1) &&
           !writes_.touch(target, time, last_read);
  }

  Recording& recording_;
  const Uses reads_, writes_;
  std::vector<State> states_;
  int64_t last_failure_ = -1;
};

}  // namespace

// A host cannot move in the sweep that gave it a guest, but can in the next.
void drop_copies(Recording& recording) {
  if (Copies(recording).run()) Copies(recording).run();
}

}  // namespace tinyflux::compiler
