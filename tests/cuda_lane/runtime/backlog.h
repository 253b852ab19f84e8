// NCCL's launches that have been queued and are not over yet, and the waits for them.
//
// Note [Queued calls]
// A call of NCCL's returns at once. A thread carries it out when its turn has come, which is after
// the launches that precede it on its streams or use its communicator. Until then, and until its
// peers have answered, whatever is ordered after it is "not ready", and a host that waits blocks.
//
// Kernels and copies are computed by the thread that launches them, so they cannot be queued. One
// that shares no bytes with the launches before it runs at once, which gives the same values. Any
// other holds up its thread until they are over, as CUDA does when its own queue is full.
#pragma once

#include <nccl.h>

#include <functional>
#include <vector>

#include "runtime.h"
#include "vector_clock.h"

namespace stand_in {

// What NCCL runs as one kernel: a call, or a group of calls.
struct Launch {
  Clock after;              // what must be over before it starts
  std::vector<Mark> marks;  // its place on each of its streams
  std::vector<Span> spans;
  std::vector<ncclComm_t> communicators;
};

// Gives the launch its place at the end of a stream. It is defined in order.cpp.
void place_on_stream(Launch& launch, cudaStream_t stream);

void queue(Launch launch, std::function<void()> work);

// Whether every launch that the clock has reached is over.
bool is_ready(const Clock& clock);

// The caller of these must not hold `state_mutex`.
void wait_until_ready(const Clock& clock);
void wait_for_bytes(const Clock& clock, const Span& span);
void wait_for_launches_of(ncclComm_t communicator);

}  // namespace stand_in
