// A place where memory lives and kernels run. Devices last as long as the process.
#pragma once

#include "core/allocator.h"
#include "core/kernel.h"

namespace tinyflux {

class Device {
 public:
  virtual ~Device() = default;

  virtual const std::string& name() const = 0;  // "cpu", "cuda:0"
  virtual CachingAllocator& allocator() = 0;

  // Null if the device has no such kernel, or if the kernel declines the request.
  virtual PlanPtr prepare(const std::string& kernel, const Request& request) = 0;
  virtual void run(const Plan& plan, void* const* data, void* workspace) = 0;

  // Copies from and to host memory, in order with kernels. The host side is free on return.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  virtual void synchronize() = 0;
};

Device& cpu_device();

// Takes the CPU's kernels from the shared library at `path`.
void load_cpu_kernels(const std::string& path);

// The instruction sets that this processor can run, best first.
std::vector<std::string> cpu_instruction_sets();

}  // namespace tinyflux
