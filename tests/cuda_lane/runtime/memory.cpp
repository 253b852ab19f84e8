// Device memory, pinned memory and the copies between them.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "runtime.h"

namespace stand_in {
namespace {

struct Block {
  size_t bytes;
  Residence residence;
};
auto& blocks = *new std::map<const char*, Block>;  // by first address

void remember(void* pointer, size_t bytes, cudaMemoryType type) {
  const Lock lock(state_mutex);
  blocks[static_cast<char*>(pointer)] = {bytes, {type, current_card()}};
  count(type == cudaMemoryTypeDevice ? "device_bytes" : "pinned_bytes", bytes);
}

// The block's size, or 0 if no block starts there.
size_t forget(void* pointer) {
  const Lock lock(state_mutex);
  const auto block = blocks.extract(static_cast<char*>(pointer));
  return block ? block.mapped().bytes : 0;
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (cards_are_idle() ? MAP_NORESERVE : 0);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  // CUDA does not clear memory. These bytes are NaN in every float type, so reading them shows.
  *pointer = cards_are_idle() ? start : memset(start, 0xff, bytes);
  remember(start, bytes, type);
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();  // as cudaFree and cudaFreeHost do
  return munmap(pointer, forget(pointer)) == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

Residence residence_of(const void* pointer) {
  const Lock lock(state_mutex);
  const auto* address = static_cast<const char*>(pointer);
  if (auto block = blocks.upper_bound(address); block != blocks.begin()) {
    --block;
    if (address < block->first + block->second.bytes) return block->second.residence;
  }
  return {cudaMemoryTypeUnregistered, -1};
}

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  if (residence_of(pointer).type != cudaMemoryTypeUnregistered) {
    return cudaErrorHostMemoryAlreadyRegistered;
  }
  remember(pointer, bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  return forget(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Residence residence = residence_of(pointer);
  *attributes = {};
  attributes->type = residence.type;
  attributes->device = residence.card;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const cudaMemoryType target = residence_of(to).type, source = residence_of(from).type;
  if ((target == cudaMemoryTypeDevice) != (source == cudaMemoryTypeDevice)) {
    count(target == cudaMemoryTypeDevice ? "to_device" : "to_host", bytes);
  }
  if (target == cudaMemoryTypeUnregistered || source == cudaMemoryTypeUnregistered) {
    count("pageable_bytes", bytes);
  }
  record_access(from, bytes, stream, Use::read, "cudaMemcpyAsync");
  record_access(to, bytes, stream, Use::write, "cudaMemcpyAsync");
  if (!cards_are_idle() || (target != cudaMemoryTypeDevice && source != cudaMemoryTypeDevice)) {
    memmove(to, from, bytes);
  } else if (target != cudaMemoryTypeDevice) {
    // Pages that are dropped read as zeros too, and take no memory.
    const bool whole_pages = (reinterpret_cast<size_t>(to) | bytes) % 4096 == 0;
    const bool droppable = whole_pages && target == cudaMemoryTypeHost;
    if (!droppable || madvise(to, bytes, MADV_DONTNEED) != 0) memset(to, 0, bytes);
  }
  // Despite its name, this call blocks when it copies into pageable memory.
  if (target == cudaMemoryTypeUnregistered) wait_for_copy(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  record_access(pointer, bytes, stream, Use::write, "cudaMemsetAsync");
  if (!cards_are_idle()) memset(pointer, value, bytes);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace stand_in
