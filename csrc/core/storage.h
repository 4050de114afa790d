// A block of elements on a device. Tensors are views of it.
#pragma once

#include "core/device.h"

namespace tinyflux {

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Bytes from a device's allocator, given back on destruction.
class Block {
 public:
  Block() = default;
  Block(Device& device, size_t bytes)
      : allocator_(&device.allocator()), data_(allocator_->allocate(bytes)), bytes_(bytes) {
    if (!data_) {
      throw OutOfMemory("cannot allocate " + std::to_string(bytes) + " bytes on " + device.name() +
                        ", where tensors hold " + std::to_string(allocator_->stats().allocated) +
                        ". Use a smaller batch or shape, or free other tensors.");
    }
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    if (data_) allocator_->free(data_, bytes_);
  }

  char* data() const { return data_; }

 private:
  CachingAllocator* allocator_ = nullptr;
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

class Storage {
 public:
  Storage(Device& device, DType dtype, int64_t size)
      : device(device),
        dtype(dtype),
        size(size),
        block_(device, size * itemsize(dtype)),
        data_(block_.data()) {}

  // Over memory that something else owns.
  Storage(Device& device, DType dtype, int64_t size, char* data)
      : device(device), dtype(dtype), size(size), data_(data) {}

  char* at(int64_t offset) const { return data_ + offset * itemsize(dtype); }

  Device& device;
  const DType dtype;
  const int64_t size;

 private:
  Block block_;
  char* data_;
};

}  // namespace tinyflux
