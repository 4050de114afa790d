// How a CPU kernel joins the library, and how it reaches the thread pool.
#pragma once

#include <type_traits>

#include "core/cpu_library.h"
#include "core/operands.h"

extern "C" [[gnu::visibility("default")]] tinyflux::CpuLibrary tinyflux_cpu_library;

// For what runs once for each plan. Compiling it for size makes the build much quicker.
#define TINYFLUX_PLANNING [[gnu::cold]]

namespace tinyflux::cpu {

// A kernel registers itself at the end of its file: `const Register gemm("gemm", prepare_gemm);`
// Each folder is compiled as one unit, so a file keeps its short names in a namespace of its own.
struct Register {
  Register(const char* name, Prepare prepare);
};

// Builds `P<float>` or `P<double>` as `dtype` says, and declines every other type. It is static
// because GCC would otherwise merge instances whose `P` have one name in different unnamed
// namespaces.
template <template <class> class P, class... Args>
TINYFLUX_PLANNING static PlanPtr plan_for_float(DType dtype, const Args&... args) {
  if (dtype == DType::Float32) return std::make_unique<P<float>>(args...);
  if (dtype == DType::Float64) return std::make_unique<P<double>>(args...);
  return nullptr;
}

// Calls `body(chunk, worker)` for every chunk, on at most `workers` threads, the caller included.
//
// Chunks are handed out as threads come free. `worker` is below `workers` and may select scratch
// space, but results must depend on `chunk` alone. The body must not throw. A nested call runs on
// the calling thread, as worker 0.
template <class Body>
void parallel_for(int64_t chunks, int workers, Body&& body) {
  if (chunks <= 1 || workers <= 1) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) body(chunk, 0);
    return;
  }
  auto call = [](void* context, int64_t chunk, int worker) {
    (*static_cast<std::remove_reference_t<Body>*>(context))(chunk, worker);
  };
  tinyflux_cpu_library.parallel_for(chunks, workers, call,
                                    const_cast<void*>(static_cast<const void*>(&body)));
}

// A division of `count` items into chunks that are worth a thread's while.
class Partition {
 public:
  Partition() = default;

  // `cost` is the work per item, in units of about one float read or written.
  Partition(int64_t count, int64_t cost, int threads) : count_(count) {
    // Several chunks a thread, so that one that is descheduled holds up little.
    int64_t most = threads > 1 ? int64_t{threads} * kChunksPerThread : 1;
    auto worthwhile = static_cast<int64_t>(std::min<double>(double(count) * cost / kGrain, most));
    step_ = std::max<int64_t>(ceil_div(count, std::max<int64_t>(worthwhile, 1)), 1);
    workers_ = static_cast<int>(std::clamp<int64_t>(chunks(), 1, threads));
  }

  int64_t chunks() const { return ceil_div(count_, step_); }
  int workers() const { return workers_; }
  int64_t chunk_of(int64_t item) const { return item / step_; }

  // Calls `body(begin, end, worker)` for every chunk.
  template <class Body>
  void run(Body&& body) const {
    parallel_for(chunks(), workers_, [&](int64_t chunk, int worker) {
      body(chunk * step_, std::min(count_, (chunk + 1) * step_), worker);
    });
  }

 private:
  static constexpr int64_t kGrain = 32768;
  static constexpr int64_t kChunksPerThread = 4;

  int64_t count_ = 0;
  int64_t step_ = 1;
  int workers_ = 1;
};

}  // namespace tinyflux::cpu
