// Uploads that do not wait for the GPU.
#pragma once

#include <array>

#include "cuda/driver.h"

namespace tinyflux::cuda {

// A ring of pinned buffers. Data is copied into one, and from there in the stream's own time, so
// the host waits only when it is a whole ring ahead.
class Staging {
 public:
  void upload(char* to, const char* from, size_t bytes, CUstream stream);

 private:
  static constexpr size_t kBufferBytes = size_t{8} << 20;
  struct Buffer {
    void* data = nullptr;
    CUevent drained = nullptr;
  };

  void next_buffer();

  std::array<Buffer, 32> buffers_;  // each pinned when it is first needed
  size_t current_ = 0, used_ = kBufferBytes;
};

}  // namespace tinyflux::cuda
