// Replays a compiled call's launches as one CUDA graph.
#pragma once

#include <list>
#include <set>

#include "core/sequence.h"
#include "cuda/driver.h"

namespace tinyflux::cuda {

// The graphs of one sequence. A graph has its addresses and numbers built in, and a call's inputs
// and results may lie anywhere. But the allocator soon repeats itself, so a few graphs serve.
class Graphs {
 public:
  Graphs(const Sequence& sequence, CUcontext context);
  Graphs(const Graphs&) = delete;
  ~Graphs();

  // The graph for these bases, or null. It is captured, on the idle stream `spare`, the second
  // time that they are seen: the first has made the libraries load all that they need. A graph is
  // not used after `generation` has changed.
  CUgraphExec find(const Sequence& sequence, Sequence::Bases bases, int64_t generation,
                   CUstream spare);

 private:
  static constexpr size_t kMostEntries = 32;
  struct Entry {
    std::vector<int64_t> key;
    CUgraphExec graph = nullptr;
  };

  CUcontext context_;
  std::set<int64_t> used_bases_;
  std::vector<Sequence::Address> immediates_;
  std::list<Entry> entries_;  // the most recently used first
  bool capturable_ = true;
};

// Queues each launch in turn.
void enqueue(const Sequence& sequence, Sequence::Bases bases, CUstream stream);

}  // namespace tinyflux::cuda
