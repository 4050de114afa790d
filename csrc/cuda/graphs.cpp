#include "cuda/graphs.h"

#include <cstring>

#include "cuda/schedule.h"

namespace tinyflux::cuda {
namespace {

// Null if a library does something that a graph cannot hold. Any other failure will happen again,
// and be raised, when the launches are queued one by one.
CUgraphExec capture(const Sequence& sequence, Sequence::Bases bases, CUstream stream) {
  TINYFLUX_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  bool queued = true;
  try {
    enqueue(sequence, bases, stream);
  } catch (const std::exception&) {
    queued = false;
  }
  CUgraph graph;
  if (driver().cuStreamEndCapture(stream, &graph) != CUDA_SUCCESS) return nullptr;
  CUgraphExec executable;
  const bool built = queued && driver().cuGraphInstantiate(&executable, graph, 0) == CUDA_SUCCESS;
  TINYFLUX_CU(cuGraphDestroy, graph);
  return built ? executable : nullptr;
}

}  // namespace

void enqueue(const Sequence& sequence, Sequence::Bases bases, CUstream stream) {
  std::vector<void*> data;
  for (const auto& [plan, operands] : sequence.steps) {
    data.clear();
    for (const Sequence::Address& operand : operands) data.push_back(operand.in(bases));
    plan->run({data.data(), sequence.workspace.in(bases), stream});
  }
}

Graphs::Graphs(const Sequence& sequence, CUcontext context) : context_(context) {
  for (const auto& [plan, operands] : sequence.steps) {
    const auto* schedule = dynamic_cast<const Schedule*>(plan.get());
    if (!schedule) continue;  // It has nothing to do.
    if (schedule->workspace) used_bases_.insert(sequence.workspace.base);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (schedule->kinds[i] == Operand::Kind::Array) used_bases_.insert(operands[i].base);
      if (schedule->kinds[i] == Operand::Kind::Immediate) immediates_.push_back(operands[i]);
    }
  }
}

// The driver frees a graph that is still running once it has finished.
Graphs::~Graphs() {
  try {
    ContextScope scope(context_);
    for (const Entry& entry : entries_) {
      if (entry.graph) TINYFLUX_CU(cuGraphExecDestroy, entry.graph);
    }
  } catch (const std::runtime_error&) {
    // The driver has shut down, or has an error that it gives to every later call too.
  }
}

CUgraphExec Graphs::find(const Sequence& sequence, Sequence::Bases bases, int64_t generation,
                         CUstream spare) {
  if (!capturable_) return nullptr;
  std::vector<int64_t> key{generation};
  for (int64_t base : used_bases_) key.push_back(reinterpret_cast<int64_t>(bases[base]));
  for (const Sequence::Address& immediate : immediates_) {
    std::memcpy(&key.emplace_back(), immediate.in(bases), sizeof(int64_t));
  }

  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) {
    entries_.push_front({std::move(key)});
    if (entries_.size() > kMostEntries) {
      const CUgraphExec oldest = entries_.back().graph;
      entries_.pop_back();
      if (oldest) TINYFLUX_CU(cuGraphExecDestroy, oldest);
    }
    return nullptr;
  }
  entries_.splice(entries_.begin(), entries_, found);
  if (!found->graph) capturable_ = (found->graph = capture(sequence, bases, spare));
  return found->graph;
}

}  // namespace tinyflux::cuda
