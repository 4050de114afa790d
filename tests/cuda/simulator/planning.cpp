// What the real cuDNN asks of the driver as it builds plans. It never gets to launch anything.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

CUresult cuLibraryLoadData(CUlibrary* library, const void*, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return *library = reinterpret_cast<CUlibrary>(1), CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) {
  return *kernel = reinterpret_cast<CUkernel>(library), CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel, CUdevice) {
  return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary) { return CUDA_SUCCESS; }

// It and NVRTC look these up by their old names, whether or not it calls them.
#define STUB(name)                                                             \
  extern "C" [[gnu::visibility("default")]] CUresult stub_##name() asm(#name); \
  CUresult stub_##name() { return CUDA_ERROR_STUB_LIBRARY; }
// clang-format off
STUB(cuCtxGetLimit) STUB(cuCtxPopCurrent) STUB(cuCtxPushCurrent) STUB(cuKernelGetAttribute)
STUB(cuLaunchCooperativeKernel) STUB(cuLaunchKernelEx) STUB(cuLibraryLoadFromFile)
STUB(cuLinkAddData) STUB(cuLinkComplete) STUB(cuLinkCreate) STUB(cuLinkDestroy)
STUB(cuOccupancyMaxPotentialClusterSize) STUB(cuStreamGetCtx) STUB(cuGetExportTable)
STUB(cuOccupancyMaxActiveBlocksPerMultiprocessor) STUB(cuKernelGetFunction) STUB(cuFuncSetAttribute)
    // clang-format on
