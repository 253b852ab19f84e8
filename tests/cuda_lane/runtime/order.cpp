// Streams and events, and the accesses to memory that they leave unordered.
// See Note [Vector clocks].
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <string_view>
#include <utility>
#include <vector>

#include "backlog.h"
#include "runtime.h"
#include "vector_clock.h"

namespace stand_in {
namespace {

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

// What the calling thread is doing: see stand_in/serving.py.
enum class Role : uint8_t { ordinary, writes_back, serves };
thread_local Role own_role = Role::ordinary;

struct Access : Span {
  Mark mark;
  std::string what;
  Role role = own_role;

  [[nodiscard]] bool may_race(const Access& other) const {
    return role != Role::ordinary && other.role != Role::ordinary && role != other.role;
  }

  // Whether all that would race `earlier` from now on would race this access too.
  [[nodiscard]] bool stands_for(const Access& earlier) const {
    if (role != Role::ordinary && role != earlier.role) return false;
    const bool same_kind = earlier.use == use && earlier.mark.timeline == mark.timeline;
    return begin <= earlier.begin && earlier.end <= end && (use == Use::write || same_kind);
  }

  [[nodiscard]] std::string describe() const {
    return (use == Use::write ? "a write by " : "a read by ") + what + " on " +
           (mark.timeline == kHost ? "the host" : "stream " + std::to_string(mark.timeline - 1));
  }
};
auto& in_flight = *new std::vector<Access>;

thread_local bool just_waited_for_copy = false;

// Returns the clock of the access, or an empty one if nothing can be in its way.
Clock record(const Span& span, size_t timeline, const char* what) {
  const Lock lock(state_mutex);
  just_waited_for_copy = false;
  if (cards_are_idle() || span.begin == span.end) return {};
  // No stream uses pageable memory after the call that named it has returned.
  if (residence_of(span.begin).type == cudaMemoryTypeUnregistered) return {};
  Clock& clock = clocks[timeline];
  clock.wait_for(clocks[kHost]);  // what the host has seen finish precedes whatever it queues
  Access access{span, clock.advance(timeline), what};

  const auto raced = std::find_if(in_flight.begin(), in_flight.end(), [&](const Access& earlier) {
    return access.conflicts_with(earlier) && !access.may_race(earlier) &&
           !clock.has_reached(earlier.mark);
  });
  if (raced != in_flight.end()) report_fault(access.describe() + " races " + raced->describe());

  std::erase_if(in_flight, [&](const Access& earlier) {
    return clocks[kHost].has_reached(earlier.mark) || access.stands_for(earlier);
  });
  if (timeline != kHost) in_flight.push_back(std::move(access));
  return clock;
}

Clock clock_of(cudaStream_t stream) {
  const Lock lock(state_mutex);
  return clocks[timeline_of(stream)];
}

Clock clock_of(cudaEvent_t event) {
  const Lock lock(state_mutex);
  return event_of(event).clock;
}

void make_host_wait(const Clock& clock) {
  wait_until_ready(clock);
  const Lock lock(state_mutex);
  clocks[kHost].wait_for(clock);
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
  const Span span(pointer, bytes, use);
  wait_for_bytes(record(span, timeline_of(stream), what), span);
}

void record_queued_access(const Span& span, cudaStream_t stream, const char* what) {
  record(span, timeline_of(stream), what);
}

void place_on_stream(Launch& launch, cudaStream_t stream) {
  const Lock lock(state_mutex);
  Clock& clock = clocks[timeline_of(stream)];
  clock.wait_for(clocks[kHost]);
  launch.after.wait_for(clock);
  launch.marks.push_back(clock.advance(timeline_of(stream)));
}

void wait_for_copy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  just_waited_for_copy = true;
}

extern "C" {

void stand_in_take_role(int role) { own_role = static_cast<Role>(role); }

void stand_in_access(void* pointer, size_t bytes, cudaStream_t stream, bool on_host, bool writes,
                     const char* what) {
  const Span span(pointer, bytes, writes ? Use::write : Use::read);
  wait_for_bytes(record(span, on_host ? kHost : timeline_of(stream), what), span);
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
  make_host_wait(clock_of(stream));
  if (!std::exchange(just_waited_for_copy, false)) count("host_waits");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Clock all;
  {
    const Lock lock(state_mutex);
    for (const Clock& clock : clocks) all.wait_for(clock);
  }
  make_host_wait(all);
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
  make_host_wait(clock_of(event));
  count("host_waits");
  return cudaSuccess;
}

// torch's allocators reuse memory on the strength of a "done", so it orders what the host queues
// next. NCCL's watchdog also polls, from a thread of its own. If its answers counted, they would
// hide races at random.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (cards_are_idle()) return cudaSuccess;
  const Lock lock(state_mutex);
  if (!is_ready(event_of(event).clock)) return cudaErrorNotReady;
  if (!thread_is("pt_nccl")) clocks[kHost].wait_for(event_of(event).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock(state_mutex);
  if (!is_ready(clocks[timeline_of(stream)])) return cudaErrorNotReady;
  if (on_compute_thread()) clocks[kHost].wait_for(clocks[timeline_of(stream)]);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(state_mutex);
  if (!is_ready(event_of(start).clock) || !is_ready(event_of(end).clock)) return cudaErrorNotReady;
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *milliseconds = Milliseconds(event_of(end).time - event_of(start).time).count();
  return cudaSuccess;
}

}  // extern "C"
}  // namespace stand_in
