// The CUDA runtime and driver: which devices there are, and their errors.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device.h"

using namespace stand_in;

namespace {

thread_local cudaError_t launch_error = cudaSuccess;
thread_local bool are_launches_ignored = false;

// A launch gets here only if kernels.py has no CPU kernel for it. Doing nothing would leave
// wrong values in silence.
cudaError_t refuse_launch() {
  if (are_launches_ignored) return cudaSuccess;
  std::fputs("stand-in: this CUDA kernel has no CPU twin\n", stderr);
  return launch_error = cudaErrorNotSupported;
}

CUresult do_nothing() { return CUDA_SUCCESS; }

}  // namespace

// Defines the symbol whatever the headers say of its parameters.
#define ANSWER(name, result)                   \
  extern "C" int answer_##name() asm(#name);   \
  int answer_##name() { return result; }

ANSWER(__cudaLaunchKernel, refuse_launch())
ANSWER(cudaLaunchKernel, refuse_launch())
ANSWER(cudaLaunchKernelExC, refuse_launch())

ANSWER(__cudaGetKernel, cudaSuccess)
ANSWER(__cudaPopCallConfiguration, cudaSuccess)
ANSWER(__cudaPushCallConfiguration, cudaSuccess)
ANSWER(__cudaRegisterFatBinaryEnd, cudaSuccess)
ANSWER(__cudaRegisterFunction, cudaSuccess)
ANSWER(__cudaRegisterVar, cudaSuccess)
ANSWER(__cudaUnregisterFatBinary, cudaSuccess)
ANSWER(cuCtxSetCurrent, cudaSuccess)
ANSWER(cuInit, cudaSuccess)
ANSWER(cudaFuncSetAttribute, cudaSuccess)
ANSWER(cudaGraphDestroy, cudaSuccess)
ANSWER(cudaGraphExecDestroy, cudaSuccess)
ANSWER(cudaGraphRetainUserObject, cudaSuccess)
ANSWER(cudaStreamDestroy, cudaSuccess)
ANSWER(cudaThreadExchangeStreamCaptureMode, cudaSuccess)
ANSWER(cudaUserObjectCreate, cudaSuccess)
ANSWER(cudaUserObjectRelease, cudaSuccess)

extern "C" {

void stand_in_ignore_launches(bool are_ignored) { are_launches_ignored = are_ignored; }

void stand_in_note_kernel_is_caller(bool is_caller) { is_called_by_kernel = is_caller; }

void stand_in_fail_assert() {
  auto lock = lock_device();
  sticky_error = cudaErrorAssert;
}

cudaError_t cudaPeekAtLastError() { return sticky_error ? sticky_error : launch_error; }

cudaError_t cudaGetLastError() {
  auto error = cudaPeekAtLastError();
  launch_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::atoi(std::getenv("STAND_IN_GPUS"));
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  int count;
  cudaGetDeviceCount(&count);
  if (device < 0 || device >= count) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

// An H100's, roughly. torch divides by several of these.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = 48 * 1024;
  std::fill_n(properties->maxGridSize, 3, 65535);
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  size_t free;
  return cudaMemGetInfo(&free, &properties->totalGlobalMem);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(do_nothing);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

void* __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&current_device);  // anything but null
  return CUDA_SUCCESS;
}

}  // extern "C"
