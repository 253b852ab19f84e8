// What the parts of the stand-in share. It is one library, preloaded in the place of the CUDA
// runtime, the driver and NCCL. docs/gpu.md says what it does and does not prove.
//
// "Device" memory is host memory, and a kernel or a copy has done its work when it returns. Only
// NCCL's calls are left for later: see Note [Queued calls]. What a GPU could have reordered is
// found by bookkeeping: see Note [Vector clocks].
//
// torch still calls in while the process exits, so global containers are leaked, not destroyed.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>
#include <string>

namespace stand_in {

// Guards the memory map, the clocks, the accesses in flight and the backlog.
inline std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// ---- reports.cpp

// Adds to one of the counters that stand_in/__init__.py describes.
void count(const char* counter, long amount = 1);

// Records something that would be wrong on a GPU, or that cannot be checked. It fails the run.
void report_fault(const std::string& message);

// ---- idle.cpp

// Whether CUDA_LANE_IDLE is 1. The cards then accept all work and do none, so that a program takes
// only the host's time. Nothing is checked for races, and no value on a card means anything.
bool cards_are_idle();

// ---- cards.cpp

int current_card();

// The machine's number for a card that this process knows as `card`, after CUDA_VISIBLE_DEVICES.
int physical_card(int card);

// ---- memory.cpp

struct Residence {
  cudaMemoryType type;  // device, host (which means pinned) or unregistered (pageable)
  int card;
};
Residence residence_of(const void* pointer);

// ---- order.cpp

enum class Use { read, write };

struct Span {
  Span(const void* pointer, size_t bytes, Use use)
      : begin(static_cast<const char*>(pointer)), end(begin + bytes), use(use) {}

  [[nodiscard]] bool conflicts_with(const Span& other) const {
    return begin < other.end && other.begin < end && (use == Use::write || other.use == Use::write);
  }

  const char *begin, *end;
  Use use;
};

// Queues a use of memory on a stream, and reports the earlier uses that it races.
void record_queued_access(const Span& span, cudaStream_t stream, const char* what);

// The same for a use that the caller is about to make. It blocks while NCCL needs those bytes.
void record_access(const void* pointer, size_t bytes, cudaStream_t stream, Use use,
                   const char* what);

// Blocks the host for the sake of a copy. torch usually synchronizes next, and that counts as one.
void wait_for_copy(cudaStream_t stream);

}  // namespace stand_in
