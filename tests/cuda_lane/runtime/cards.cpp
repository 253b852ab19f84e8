// The cards, as the runtime, the driver and NVML describe them: CUDA_LANE_CARDS of one H100.
#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "runtime.h"

namespace stand_in {
namespace {

constexpr int kMajor = 9, kMinor = 0, kMultiprocessors = 132, kMostSharedBytes = 227 << 10;
constexpr size_t kCardBytes = size_t{80} << 30;

thread_local int current = 0;

int installed_cards() {
  const char* cards = getenv("CUDA_LANE_CARDS");
  return cards ? atoi(cards) : 4;
}

// As in CUDA, the list ends at the first entry that names no card.
std::vector<int> read_visible_cards() {
  std::vector<int> cards;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) {
    for (int card = 0; card < installed_cards(); ++card) cards.push_back(card);
    return cards;
  }
  std::istringstream entries(listed);
  for (int card = 0; entries >> card && card >= 0 && card < installed_cards(); entries.ignore()) {
    cards.push_back(card);
  }
  return cards;
}

// CUDA starts at a process's first call. From then on it ignores CUDA_VISIBLE_DEVICES, and it
// refuses to work in a forked child.
struct Session {
  static inline bool forked = false;  // torch asks several times an operator, so no system call
  std::vector<int> cards = read_visible_cards();

  Session() {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }

  [[nodiscard]] cudaError_t status() const {
    if (forked) return cudaErrorInitializationError;
    return cards.empty() ? cudaErrorNoDevice : cudaSuccess;
  }

  [[nodiscard]] cudaError_t status_of(int card) const {
    if (status() != cudaSuccess) return status();
    return card >= 0 && card < static_cast<int>(cards.size()) ? cudaSuccess
                                                              : cudaErrorInvalidDevice;
  }
};

const Session& session() {
  static const auto& started = *new Session;
  return started;
}

// The driver's error codes are the runtime's, under other names.
CUresult for_driver(cudaError_t error) { return static_cast<CUresult>(error); }

}  // namespace

int current_card() { return current; }

int physical_card(int card) { return session().cards.at(card); }

extern "C" {

// ---- The runtime.

cudaError_t cudaGetDeviceCount(int* cards) {
  *cards = static_cast<int>(session().cards.size());
  return session().status();
}

cudaError_t cudaGetDevice(int* card) {
  *card = current;
  return session().status();
}

cudaError_t cudaSetDevice(int card) {
  const cudaError_t status = session().status_of(card);
  if (status == cudaSuccess) current = card;
  return status;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int card) {
  if (const cudaError_t status = session().status_of(card); status != cudaSuccess) return status;
  *properties = {};
  strcpy(properties->name, "stand-in H100");
  memset(&properties->uuid, 1 + physical_card(card), sizeof properties->uuid);
  properties->major = kMajor;
  properties->minor = kMinor;
  properties->totalGlobalMem = kCardBytes;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  std::ranges::copy(std::array{1024, 1024, 64}, properties->maxThreadsDim);
  std::ranges::copy(std::array{INT_MAX, 65535, 65535}, properties->maxGridSize);
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = kMostSharedBytes;
  properties->sharedMemPerMultiprocessor = 228 << 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int card) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = kMajor;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = kMinor;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = INT_MAX;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = kMostSharedBytes;
      break;
    default:
      report_fault("attribute " + std::to_string(attribute) + " of a card is not modelled");
      return cudaErrorNotSupported;
  }
  return session().status_of(card);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kCardBytes;
  return cudaSuccess;
}

// A kernel has run when its launch returns, so no error arrives later.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// ---- The driver, which op_builder and torch open for themselves.

CUresult cuInit(unsigned) { return for_driver(session().status()); }

CUresult cuDriverGetVersion(int* version) { return for_driver(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* cards) { return for_driver(cudaGetDeviceCount(cards)); }

CUresult cuDeviceGet(CUdevice* handle, int card) {
  *handle = card;
  return for_driver(session().status_of(card));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
  return for_driver(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), card));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&current);  // callers ask only whether there is one
  return CUDA_SUCCESS;
}

// ---- NVML, through which torch counts the cards without starting CUDA.

int nvmlInit() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* cards) {
  *cards = installed_cards();
  return 0;
}

// When it runs out of memory, torch's allocator asks which processes use the card. It looks up all
// the functions below before it calls any.

constexpr int kNvmlNotSupported = 3;

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) {
  *handle = &current;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* handle, unsigned* count, void* processes) {
  return nvmlDeviceGetComputeRunningProcesses(handle, count, processes);
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNvmlNotSupported; }

}  // extern "C"
}  // namespace stand_in
