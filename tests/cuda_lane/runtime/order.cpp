// Streams and events, and the accesses to memory that they leave unordered.
//
// Note [Vector clocks]
// Each stream, and the host, is a timeline that numbers its accesses 1, 2, 3 and so on. Each also
// has a clock, which says for every timeline how many of its accesses are certain to be over when
// this one's next begins. An event is a copy of a clock, and waiting for it raises the waiter's
// clock to it. Two accesses race if they overlap, one of them writes, and the clock of the later
// has not reached the number of the earlier. So a race is found whether or not it would have
// bitten.
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime.h"

namespace stand_in {
namespace {

class Clock {
 public:
  [[nodiscard]] bool has_reached(size_t timeline, uint64_t number) const {
    return timeline < numbers_.size() && numbers_[timeline] >= number;
  }

  uint64_t advance(size_t timeline) {
    numbers_.resize(std::max(numbers_.size(), timeline + 1));
    return ++numbers_[timeline];
  }

  void wait_for(const Clock& other) {
    numbers_.resize(std::max(numbers_.size(), other.numbers_.size()));
    for (size_t timeline = 0; timeline < other.numbers_.size(); ++timeline) {
      numbers_[timeline] = std::max(numbers_[timeline], other.numbers_[timeline]);
    }
  }

 private:
  std::vector<uint64_t> numbers_;
};

// The host is timeline 0, the default stream is 1, and the other streams follow. A stream's handle
// is a multiple of 16, since CUDA gives the smallest numbers to the default stream.
constexpr size_t kHost = 0, kHandleStep = 16;
auto& clocks = *new std::deque<Clock>(2);

size_t timeline_of(cudaStream_t stream) {
  return 1 + reinterpret_cast<size_t>(stream) / kHandleStep;
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

struct Access {
  const char *begin, *end;
  size_t timeline;
  uint64_t number;
  Use use;
  std::string what;

  [[nodiscard]] bool conflicts_with(const Access& other) const {
    return begin < other.end && other.begin < end && (use == Use::write || other.use == Use::write);
  }

  // Whether all that would race `earlier` from now on would race this access too.
  [[nodiscard]] bool stands_for(const Access& earlier) const {
    const bool same_kind = earlier.use == use && earlier.timeline == timeline;
    return begin <= earlier.begin && earlier.end <= end && (use == Use::write || same_kind);
  }

  [[nodiscard]] std::string describe() const {
    return (use == Use::write ? "a write by " : "a read by ") + what + " on " +
           (timeline == kHost ? "the host" : "stream " + std::to_string(timeline - 1));
  }
};
auto& in_flight = *new std::vector<Access>;

thread_local bool just_waited_for_copy = false;

void record(const void* pointer, size_t bytes, size_t timeline, Use use, const char* what) {
  const Lock lock(state_mutex);
  just_waited_for_copy = false;
  if (cards_are_idle()) return;
  // No stream uses pageable memory after the call that named it has returned.
  if (bytes == 0 || residence_of(pointer).type == cudaMemoryTypeUnregistered) return;
  Clock& clock = clocks[timeline];
  clock.wait_for(clocks[kHost]);  // what the host has seen finish precedes whatever it queues
  const auto* begin = static_cast<const char*>(pointer);
  Access access{begin, begin + bytes, timeline, clock.advance(timeline), use, what};

  const auto raced = std::find_if(in_flight.begin(), in_flight.end(), [&](const Access& earlier) {
    return access.conflicts_with(earlier) && !clock.has_reached(earlier.timeline, earlier.number);
  });
  if (raced != in_flight.end()) report_fault(access.describe() + " races " + raced->describe());

  std::erase_if(in_flight, [&](const Access& earlier) {
    return clocks[kHost].has_reached(earlier.timeline, earlier.number) ||
           access.stands_for(earlier);
  });
  if (timeline != kHost) in_flight.push_back(std::move(access));
}

bool thread_is(std::string_view prefix) {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  return std::string_view(name).starts_with(prefix);
}

bool on_compute_thread() { return gettid() == getpid() || thread_is("pt_autograd"); }

}  // namespace

void record_access(const void* pointer, size_t bytes, cudaStream_t stream, Use use,
                   const char* what) {
  record(pointer, bytes, timeline_of(stream), use, what);
}

void wait_for_copy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  just_waited_for_copy = true;
}

extern "C" {

void stand_in_access(void* pointer, size_t bytes, cudaStream_t stream, bool on_host, bool writes,
                     const char* what) {
  record(pointer, bytes, on_host ? kHost : timeline_of(stream), writes ? Use::write : Use::read,
         what);
}

// ---- Streams. As with all of torch's, none waits for the default stream unasked.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const Lock lock(state_mutex);
  *stream = reinterpret_cast<cudaStream_t>((clocks.size() - 1) * kHandleStep);
  clocks.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Lock lock(state_mutex);
  clocks[timeline_of(stream)].wait_for(event_of(event).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Lock lock(state_mutex);
  clocks[kHost].wait_for(clocks[timeline_of(stream)]);
  if (!std::exchange(just_waited_for_copy, false)) count("host_waits");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const Lock lock(state_mutex);
  for (const Clock& clock : clocks) clocks[kHost].wait_for(clock);
  count("host_waits");
  return cudaSuccess;
}

// ---- Graphs are not modelled, so no stream is ever being captured.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// ---- Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(state_mutex);
  event_of(event) = {clocks[timeline_of(stream)], std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Lock lock(state_mutex);
  clocks[kHost].wait_for(event_of(event).clock);
  count("host_waits");
  return cudaSuccess;
}

// The answer is always "done", and torch's allocators reuse memory on the strength of it, so it
// orders what the host queues next. NCCL's watchdog also polls, from a thread of its own. If its
// answers counted, they would hide races at random.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (cards_are_idle()) return cudaSuccess;
  const Lock lock(state_mutex);
  if (!thread_is("pt_nccl")) clocks[kHost].wait_for(event_of(event).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock(state_mutex);
  if (on_compute_thread()) clocks[kHost].wait_for(clocks[timeline_of(stream)]);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(state_mutex);
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *milliseconds = Milliseconds(event_of(end).time - event_of(start).time).count();
  return cudaSuccess;
}

}  // extern "C"
}  // namespace stand_in
