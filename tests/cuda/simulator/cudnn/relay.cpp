// Stands in front of the real cuDNN. That builds the plans, while Python is told of each descriptor
// and runs them. Whatever is not defined here is found in the real library, which this one links.
#include <dlfcn.h>

#pragma GCC visibility push(default)
#include <cudnn.h>

extern "C" {
void* real_cudnn;
void (*on_create)(void* descriptor, int type);
void (*on_set)(void* descriptor, int name, int type, int64_t count, const void* values);
int (*on_execute)(void* stream, void* plan, void* variant_pack);
}
#pragma GCC visibility pop

#define REAL(function) reinterpret_cast<decltype(&function)>(dlsym(real_cudnn, #function))

struct cudnnContext {
  cudaStream_t stream;
};

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return *handle = new cudnnContext{}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return *stream = handle->stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  const cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, descriptor);
  if (status == CUDNN_STATUS_SUCCESS) on_create(*descriptor, type);
  return status;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  on_set(descriptor, name, type, count, values);
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  return on_execute(handle->stream, plan, variant_pack) ? CUDNN_STATUS_EXECUTION_FAILED
                                                        : CUDNN_STATUS_SUCCESS;
}

// The frontend clears accumulators through the CUDA runtime. Python's engine uses none.
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }
