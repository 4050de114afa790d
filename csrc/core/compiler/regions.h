// Disjoint, labelled spans of a buffer.
#pragma once

#include <map>
#include <optional>

#include "core/layout.h"

namespace tinyflux::compiler {

class Regions {
 public:
  bool empty() const { return by_end_.empty(); }

  bool overlap(Span span) const {
    auto first = by_end_.upper_bound(span.begin);
    return span.begin < span.end && first != by_end_.end() && first->second.begin < span.end;
  }

  // The label of the region that holds all of `span`, if one does.
  std::optional<int> containing(Span span) const {
    auto found = by_end_.lower_bound(span.end);
    if (found == by_end_.end() || found->second.begin > span.begin) return {};
    return found->second.label;
  }

  // Cuts `span` out, and calls `cut(label)` for each region that loses anything.
  template <class F>
  void erase(Span span, F cut) {
    if (span.begin == span.end) return;
    auto next = by_end_.upper_bound(span.begin);
    while (next != by_end_.end() && next->second.begin < span.end) {
      auto& [end, region] = *next;
      cut(region.label);
      if (region.begin < span.begin) by_end_.emplace_hint(next, span.begin, region);
      if (end > span.end) {
        region.begin = span.end;
        return;
      }
      next = by_end_.erase(next);
    }
  }
  void erase(Span span) {
    erase(span, [](int) {});
  }

  void assign(Span span, int label = 0) {
    erase(span);
    if (span.begin < span.end) by_end_[span.end] = {span.begin, label};
  }

 private:
  struct Region {
    int64_t begin;
    int label;
  };
  std::map<int64_t, Region> by_end_;
};

}  // namespace tinyflux::compiler
