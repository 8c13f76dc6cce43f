// The CUDA runtime's memory. All of it is the host's.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>

#include "device.h"

using namespace stand_in;

namespace {

constexpr size_t kDeviceBytes = size_t{16} << 30;

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

auto& allocations = *new std::map<const char*, Allocation>;

Allocation allocation_at(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  auto found = allocations.upper_bound(address);
  if (found != allocations.begin() && (--found, address < found->first + found->second.bytes)) {
    return found->second;
  }
  return {0, cudaMemoryTypeUnregistered, 0};
}

bool is_pageable(const void* pointer) {
  return allocation_at(pointer).type == cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  if (bytes > kDeviceBytes) return cudaErrorMemoryAllocation;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  auto lock = lock_device();
  allocations[static_cast<char*>(*pointer = memory)] = {bytes, type, current_device};
  return cudaSuccess;
}

void launch_once(cudaStream_t stream, std::function<void()> action) {
  launch(stream, [=](cudaStream_t on) { enqueue(on, {[=] { return action(), true; }}); });
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  auto lock = lock_device();
  wait_for_all(lock);
  munmap(pointer, allocation_at(pointer).bytes);
  allocations.erase(static_cast<char*>(pointer));
  return sticky_error;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  auto lock = lock_device();
  allocations[static_cast<char*>(pointer)] = {bytes, cudaMemoryTypeHost, current_device};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  auto lock = lock_device();
  allocations.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  auto lock = lock_device();
  auto allocation = allocation_at(pointer);
  *attributes = {};
  attributes->type = allocation.type;
  attributes->device = allocation.device;
  return cudaSuccess;
}

// As in CUDA, pageable memory is read before the call returns, and a write to it is awaited.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  auto lock = lock_device();
  if (is_pageable(from)) {
    std::string staged(static_cast<const char*>(from), bytes);
    launch_once(stream, [=] { std::memcpy(to, staged.data(), bytes); });
  } else {
    launch_once(stream, [=] { std::memmove(to, from, bytes); });
  }
  return is_pageable(to) ? wait_for(lock, stream_of(stream).last) : sticky_error;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  auto lock = lock_device();
  launch_once(stream, [=] { std::memset(to, value, bytes); });
  return sticky_error;
}

}  // extern "C"
