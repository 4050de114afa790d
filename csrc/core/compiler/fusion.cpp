// Computes a map's result inside the maps and reductions that read it, instead of storing it.
//
// The result must be a temporary that is written once, whole, and the map's inputs must not change
// before its last reader. With several readers the map is repeated in each, which pays only when it
// is a fill, or broadcasts small inputs to a large result.
#include <optional>

#include "core/compiler/passes.h"

namespace tinyflux::compiler {
namespace {

constexpr size_t kMostRepeats = 4;

std::span<const Value> inputs_of(const Step& step) {
  return std::span(step.operands).subspan(step.action->results);
}

bool reads_memory(const Step& step) {
  return std::ranges::any_of(inputs_of(step), &Value::is_view);
}

bool is_worth_repeating(const Step& map, size_t times) {
  if (!map.action->computes && !reads_memory(map)) return true;
  return times <= kMostRepeats && std::ranges::all_of(inputs_of(map), [&](const Value& x) {
           int64_t distinct = 1;
           for (int i = 0; i < x.form->ndim(); ++i)
             distinct *= x.form->strides[i] ? x.form->shape[i] : 1;
           return !x.is_view() || 2 * distinct <= map.operands[0].form->count;
         });
}

// A map may do that only element for element, and a reduction not at all.
bool overwrites_an_input(const Step& step) {
  for (const Value& out : std::span(step.operands).first(step.action->results)) {
    for (const Value& x : inputs_of(step)) {
      if (overlap(x, out) && (x != out || !step.action->is_map)) return true;
    }
  }
  return false;
}

// Which axis of `out` each of `seen` is, or -1, if that only permutes and broadcasts them.
std::optional<Dims> axes_of(const Value& seen, const Value& out) {
  if (seen.offset != out.offset) return {};
  Dims axes(seen.form->ndim(), -1);
  auto moves = [](const Form& form, int i) { return form.shape[i] != 1 && form.strides[i]; };
  for (int own = 0; own < out.form->ndim(); ++own) {
    if (!moves(*out.form, own)) continue;
    int i = 0;
    while (i < axes.size() && (seen.form->shape[i] != out.form->shape[own] ||
                               seen.form->strides[i] != out.form->strides[own])) {
      ++i;
    }
    if (i == axes.size()) return {};
    axes[i] = own;
  }
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i] < 0 && moves(*seen.form, i)) return {};
  }
  return axes;
}

class Fusion {
 public:
  Fusion(Recording& recording, const std::function<const Action*(const Inlining&)>& combine)
      : recording_(recording),
        combine_(combine),
        reads_(recording, reads),
        writes_(recording, writes) {}

  // A step that has taken in an earlier one may in turn go into a later one.
  void run() {
    for (int64_t time = 0; time < std::ssize(recording_.steps); ++time) {
      std::vector<int64_t> readers = readers_that_could_compute(time);
      std::vector<Step> fused;
      for (int64_t reader : readers) {
        std::optional<Step> step = inlined(recording_.steps[time], recording_.steps[reader]);
        if (!step || overwrites_an_input(*step)) break;
        fused.push_back(std::move(*step));
      }
      if (readers.empty() || fused.size() < readers.size()) continue;
      for (size_t i = 0; i < readers.size(); ++i)
        recording_.steps[readers[i]] = std::move(fused[i]);
      recording_.steps[time] = {};
    }
    recording_.remove_dropped_steps();
  }

 private:
  // All of those that read the step's result, or none.
  std::vector<int64_t> readers_that_could_compute(int64_t time) const {
    const Step& step = recording_.steps[time];
    if (!step.action->is_map || step.action->results != 1) return {};
    const Value& out = step.operands[0];
    const Buffer& buffer = recording_.buffers[out.buffer];
    if (!buffer.is_temporary() || !buffer.is_covered_by(out) || !buffer.size ||
        writes_.of(out.buffer).size() != 1) {
      return {};
    }
    std::vector<int64_t> times;
    for (const Uses::Use& use : reads_.of(out.buffer)) {
      if (times.empty() || times.back() != use.time) times.push_back(use.time);
    }
    if (times.empty() || times.front() <= time) return {};
    if (times.size() > 1 && !is_worth_repeating(step, times.size())) return {};
    for (const Value& x : inputs_of(step)) {
      if (x.is_view() && writes_.touch(x, time, times.back() - 1)) return {};
    }
    return times;
  }

  // `consumer` with the expression of `producer` for each of its reads of that one's result.
  std::optional<Step> inlined(const Step& producer, const Step& consumer) {
    const size_t results = consumer.action->results;
    if (!results || consumer.action->compute != producer.action->compute) return {};
    const Value& out = producer.operands[0];
    Inlining inlining{producer.action, consumer.action, out.form->dtype};
    std::vector<Value> operands(consumer.operands.begin(), consumer.operands.begin() + results);
    auto wire = [&](const Value& x) {
      size_t position = std::find(operands.begin() + results, operands.end(), x) - operands.begin();
      if (position == operands.size()) operands.push_back(x);
      inlining.wiring.push_back(int(position - results));
    };
    for (const Value& x : inputs_of(consumer)) {
      if (x.buffer != out.buffer) {
        wire(x);
      } else if (auto sources = sources_as_seen(producer, x, consumer)) {
        inlining.wiring.push_back(Inlining::kProduced);
        std::ranges::for_each(*sources, wire);
      } else {
        return {};
      }
    }
    auto [known, is_new] = combined_.try_emplace(std::move(inlining));
    if (is_new) known->second = combine_(known->first);
    if (!known->second) return {};
    return Step{known->second, std::move(operands)};
  }

  // The producer's inputs, indexed as the consumer indexes `seen`, a view of its result.
  std::optional<std::vector<Value>> sources_as_seen(const Step& producer, const Value& seen,
                                                    const Step& consumer) {
    const Value& out = producer.operands[0];
    std::vector<Value> sources(producer.operands.begin() + 1, producer.operands.end());
    if (consumer.action->is_map) {
      // It would be computed again for each element that it is broadcast to.
      if (consumer.operands[0].form->count > out.form->count && producer.action->computes)
        return {};
      if (seen == out) return sources;
    } else if (!reads_memory(producer)) {
      return {};  // A reduction takes its extent from its inputs.
    }
    const bool alike = std::ranges::all_of(sources, [&](const Value& x) {
      return !x.is_view() || x.form->same_addressing(*out.form);
    });
    const std::optional<Dims> axes = alike ? std::nullopt : axes_of(seen, out);
    if (!alike && !axes) return {};
    for (Value& x : sources) {
      if (!x.is_view()) continue;
      Layout layout{x.form->dtype, seen.form->shape, seen.form->strides};
      if (alike) x.offset += seen.offset - out.offset;
      for (int i = 0; !alike && i < layout.ndim(); ++i) {
        const int axis = int((*axes)[i]) - (out.form->ndim() - x.form->ndim());
        layout.strides[i] = axis >= 0 && x.form->shape[axis] > 1 ? x.form->strides[axis] : 0;
      }
      x.form = recording_.intern(layout);
    }
    return sources;
  }

  Recording& recording_;
  const std::function<const Action*(const Inlining&)>& combine_;
  const Uses reads_, writes_;
  std::map<Inlining, const Action*> combined_;
};

}  // namespace

void fuse_maps(Recording& recording, const std::function<const Action*(const Inlining&)>& combine) {
  Fusion(recording, combine).run();
}

}  // namespace tinyflux::compiler
