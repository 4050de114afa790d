#include "cuda/staging.h"

#include <algorithm>
#include <cstring>

namespace tinyflux::cuda {

void Staging::upload(char* to, const char* from, size_t bytes, CUstream stream) {
  for (size_t done = 0; done < bytes;) {
    if (used_ == kBufferBytes) next_buffer();
    const size_t count = std::min(bytes - done, kBufferBytes - used_);
    char* pinned = static_cast<char*>(buffers_[current_].data) + used_;
    std::memcpy(pinned, from + done, count);
    TINYFLUX_CU(cuMemcpyHtoDAsync, CUdeviceptr(to + done), pinned, count, stream);
    done += count;
    used_ += (count + 255) / 256 * 256;
    if (used_ == kBufferBytes) TINYFLUX_CU(cuEventRecord, buffers_[current_].drained, stream);
  }
}

void Staging::next_buffer() {
  const size_t next = (current_ + 1) % buffers_.size();
  Buffer& buffer = buffers_[next];
  if (!buffer.data) TINYFLUX_CU(cuMemHostAlloc, &buffer.data, kBufferBytes, 0);
  if (!buffer.drained) TINYFLUX_CU(cuEventCreate, &buffer.drained, CU_EVENT_DISABLE_TIMING);
  TINYFLUX_CU(cuEventSynchronize, buffer.drained);  // at once, if it was never recorded
  current_ = next;
  used_ = 0;
}

}  // namespace tinyflux::cuda
