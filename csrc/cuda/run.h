// Queues a job on the caller's device and stream, as one kernel with half a warp for each item.
#pragma once

#include <cuda_runtime.h>

#include "cuda/lanes.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr int kBlockThreads = 256;
template <class Job>
constexpr int kLeastBlocks = 4;  // on each SM: this allows 64 registers, and LoCo spills with 56
constexpr int kBlockItems = kBlockThreads / kLanes;

// A __grid_constant__ job can be indexed where it lies, with no copy for each thread.
template <class Job>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocks<Job>)
    process_items(const __grid_constant__ Job job) {
  const uint32_t item = blockIdx.x * kBlockItems + threadIdx.x / kLanes;
  if (item < job.items) process(job, Batch{item, 1});
}

}  // namespace ZPP_ISA

template <Target target, class Job>
const char* run(const Job& job, const Place& place) {
  static_assert(sizeof(Job) <= 4096);
  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3((job.items + kBlockItems - 1) / kBlockItems);
  launch.blockDim = dim3(kBlockThreads);
  launch.stream = reinterpret_cast<cudaStream_t>(place.stream);
  // Our copy of the runtime is not torch's. The caller has a guard that restores the device.
  cudaError_t error = cudaSetDevice(place.device);
  if (error == cudaSuccess) error = cudaLaunchKernelEx(&launch, process_items<Job>, job);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace zeropp
