// Notes a process's calls of CUDA and NCCL on a tape, a line each, and passes them on. It is
// preloaded in front of the stand-in. recording.py reads the tape, and adds the kernels.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

namespace {

struct Communicator {
  std::string name;  // the same on all its ranks
  int splits = 0;
};

// torch still calls in while the process exits, so these are leaked, not destroyed.
auto& tape = *new std::string;
auto& communicators = *new std::map<ncclComm_t, Communicator>;
std::recursive_mutex mutex;
std::atomic<bool> recording = false;
std::atomic<long> lines = 0;

// The stand-in calls some of these functions itself, which is not the program's doing.
thread_local bool inside_stand_in = false;

template <class Function, class... Arguments>
auto pass_on(Function* function, Arguments... arguments) {
  const bool was_inside = std::exchange(inside_stand_in, true);
  const auto result = function(arguments...);
  inside_stand_in = was_inside;
  return result;
}

#define NEXT(function, ...)                                                               \
  static auto* next = reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function)); \
  const auto result = pass_on(next __VA_OPT__(, ) __VA_ARGS__)

template <class... Fields>
void note(const Fields&... fields) {
  if (!recording || inside_stand_in) return;
  std::ostringstream line;
  ((line << fields << ' '), ...);
  const std::lock_guard lock(mutex);
  tape += line.str() + '\n';
  ++lines;
}

// The handles 0 and cudaStreamLegacy both mean the default stream.
uintptr_t id(cudaStream_t stream) {
  return stream == cudaStreamLegacy ? 0 : reinterpret_cast<uintptr_t>(stream);
}
uintptr_t id(cudaEvent_t event) { return reinterpret_cast<uintptr_t>(event); }

cudaMemoryType type_of(const void* pointer) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, pointer);
  return attributes.type;
}

void note_copy(const void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (!recording) return;
  const bool to_card = type_of(to) == cudaMemoryTypeDevice;
  const bool from_card = type_of(from) == cudaMemoryTypeDevice;
  if (to_card && from_card) note("kernel", id(stream), "memcpy", 2 * bytes);
  if (to_card != from_card) note("copy", id(stream), from_card, bytes);
  if (type_of(to) == cudaMemoryTypeUnregistered) note("host_waits_for_stream", id(stream));
}

size_t size_of(ncclDataType_t type) {
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  if (type == ncclFloat32 || type == ncclInt32 || type == ncclUint32) return 4;
  return type == ncclFloat64 || type == ncclInt64 || type == ncclUint64 ? 8 : 1;
}

void note_call(const char* kind, size_t count, ncclDataType_t type, ncclComm_t comm,
               cudaStream_t stream, int peer = -1) {
  const std::lock_guard lock(mutex);
  note("nccl", id(stream), kind, count * size_of(type), communicators[comm].name, peer);
}

// A rank is listed before it joins, so the list is complete once any member has the communicator.
void list_member(const std::string& name, int key, int rank_in_parent) {
  const char* rank = getenv("RANK");
  std::ofstream(std::string(getenv("CUDA_LANE_RUN")) + "/communicators", std::ios::app)
      << name << ' ' << key << ' ' << rank_in_parent << ' ' << (rank ? rank : "0") << '\n';
}

std::string list_founder(const ncclUniqueId& unique, int rank) {
  const std::string_view bytes(unique.internal, sizeof unique.internal);
  std::string name = std::to_string(std::hash<std::string_view>{}(bytes));
  if (!inside_stand_in) list_member(name, rank, 0);
  return name;
}

void remember(ncclComm_t comm, const std::string& name) {
  const std::lock_guard lock(mutex);
  communicators[comm] = {name};
}

}  // namespace

extern "C" {

void recorder_start() {
  const std::lock_guard lock(mutex);
  tape.clear();
  lines = 0;
  recording = true;
}

long recorder_lines() { return lines; }

const char* recorder_stop() {
  recording = false;
  const std::lock_guard lock(mutex);
  return tape.c_str();
}

// ---- Streams and events.

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  note("record", id(stream), id(event));
  NEXT(cudaEventRecord, event, stream);
  return result;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  note("record", id(stream), id(event));
  NEXT(cudaEventRecordWithFlags, event, stream, flags);
  return result;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  note("wait", id(stream), id(event));
  NEXT(cudaStreamWaitEvent, stream, event, flags);
  return result;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  note("host_waits_for_stream", id(stream));
  NEXT(cudaStreamSynchronize, stream);
  return result;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  note("host_waits_for_event", id(event));
  NEXT(cudaEventSynchronize, event);
  return result;
}

cudaError_t cudaDeviceSynchronize() {
  note("host_waits_for_card");
  NEXT(cudaDeviceSynchronize);
  return result;
}

// ---- Memory.

cudaError_t cudaFree(void* pointer) {
  if (pointer != nullptr) note("host_waits_for_card");
  NEXT(cudaFree, pointer);
  return result;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  note_copy(to, from, bytes, stream);
  NEXT(cudaMemcpyAsync, to, from, bytes, kind, stream);
  return result;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  note_copy(to, from, bytes, nullptr);
  note("host_waits_for_stream", 0);
  NEXT(cudaMemcpy, to, from, bytes, kind);
  return result;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  note("kernel", id(stream), "memset", bytes);
  NEXT(cudaMemsetAsync, pointer, value, bytes, stream);
  return result;
}

// ---- Communicators.

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId unique, int rank) {
  const std::string name = list_founder(unique, rank);
  NEXT(ncclCommInitRank, comm, size, unique, rank);
  remember(*comm, name);
  return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t* config) {
  const std::string name = list_founder(unique, rank);
  NEXT(ncclCommInitRankConfig, comm, size, unique, rank, config);
  remember(*comm, name);
  return result;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* comm,
                           ncclConfig_t* config) {
  std::string name;
  {
    const std::lock_guard lock(mutex);
    Communicator& known = communicators[parent];
    name = known.name + "/" + std::to_string(++known.splits) + ":" + std::to_string(colour);
  }
  int rank_in_parent = 0;
  ncclCommUserRank(parent, &rank_in_parent);
  list_member(name, key, rank_in_parent);
  NEXT(ncclCommSplit, parent, colour, key, comm, config);
  remember(*comm, name);
  return result;
}

// ---- NCCL's calls.

ncclResult_t ncclGroupStart() {
  note("group_start");
  NEXT(ncclGroupStart);
  return result;
}

ncclResult_t ncclGroupEnd() {
  note("group_end");
  NEXT(ncclGroupEnd);
  return result;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  note_call("AllGather", count, type, comm, stream);
  NEXT(ncclAllGather, in, out, count, type, comm, stream);
  return result;
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  note_call("AlltoAll", count, type, comm, stream);
  NEXT(ncclAlltoAll, in, out, count, type, comm, stream);
  return result;
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  note_call("ReduceScatter", count, type, comm, stream);
  NEXT(ncclReduceScatter, in, out, count, type, op, comm, stream);
  return result;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  note_call("AllReduce", count, type, comm, stream);
  NEXT(ncclAllReduce, in, out, count, type, op, comm, stream);
  return result;
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  note_call("Reduce", count, type, comm, stream);
  NEXT(ncclReduce, in, out, count, type, op, root, comm, stream);
  return result;
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  note_call("Broadcast", count, type, comm, stream);
  NEXT(ncclBroadcast, in, out, count, type, root, comm, stream);
  return result;
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  note_call("Broadcast", count, type, comm, stream);
  NEXT(ncclBcast, buffer, count, type, root, comm, stream);
  return result;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  note_call("Send", count, type, comm, stream, peer);
  NEXT(ncclSend, in, count, type, peer, comm, stream);
  return result;
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  note_call("Recv", count, type, comm, stream, peer);
  NEXT(ncclRecv, out, count, type, peer, comm, stream);
  return result;
}

}  // extern "C"
