// Stands in for the CUDA runtime, so that a host compiler can build the real kernels and
// sanitizers can watch them. A warp's threads are fibers, each of which runs until it must wait
// for another: as far apart as the hardware could let them drift.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

inline uint3 threadIdx;
inline uint3 blockIdx;

namespace shim {

constexpr unsigned kWarp = 32;

struct Fiber {
  ucontext_t context;
  bool finished;
  uint32_t awaited;  // the mask of the barrier that it waits at, or 0
  unsigned shuffles;
  uint64_t offered[2];  // in turns, since a lane may start a shuffle while others read the last
  alignas(64) char stack[32 << 10];
};

inline Fiber fibers[kWarp];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline cudaError_t status;

inline Fiber& self() { return fibers[threadIdx.x % kWarp]; }

// Not swapcontext, which AddressSanitizer intercepts to forget what it knows of the stack.
__attribute__((noinline, no_sanitize_address)) inline void jump(ucontext_t& from, ucontext_t& to) {
  volatile bool resumed = false;
  getcontext(&from);
  if (resumed) return;
  resumed = true;
  setcontext(&to);
}

inline void fail(cudaError_t error) {
  status = error;
  jump(self().context, scheduler);
}

inline void fiber_main() {
  kernel();
  self().finished = true;
}

// Frees every set of lanes that all wait with the mask of that very set.
inline bool release() {
  bool any = false;
  for (const Fiber& fiber : fibers) {
    const uint32_t mask = fiber.awaited;
    uint32_t arrived = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane)
      arrived |= uint32_t{fibers[lane].awaited == mask} << lane;
    if (mask == 0 || arrived != mask) continue;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (mask >> lane & 1) fibers[lane].awaited = 0;
    }
    any = true;
  }
  return any;
}

inline void run_warp(unsigned first_thread) {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, fiber_main, 0);
    fiber.finished = false;
    fiber.awaited = fiber.shuffles = 0;
  }
  do {
    for (unsigned lane = 0; lane < kWarp && status == cudaSuccess; ++lane) {
      threadIdx = {first_thread + lane, 0, 0};
      if (!self().finished && self().awaited == 0) jump(scheduler, self().context);
    }
  } while (status == cudaSuccess && release());
  for (const Fiber& fiber : fibers) {
    if (!fiber.finished && status == cudaSuccess) status = cudaErrorLaunchTimeout;
  }
}

}  // namespace shim

inline void __trap() { shim::fail(cudaErrorLaunchFailure); }

inline void __syncwarp(uint32_t mask) {
  shim::self().awaited = mask;
  shim::jump(shim::self().context, shim::scheduler);
}

template <class Value>
Value __shfl_xor_sync(uint32_t mask, Value value, int distance) {
  const unsigned source = (threadIdx.x % shim::kWarp) ^ distance;
  if ((mask >> source & 1) == 0) shim::fail(cudaErrorIllegalInstruction);
  const unsigned turn = shim::self().shuffles++ % 2;
  std::memcpy(&shim::self().offered[turn], &value, sizeof value);
  __syncwarp(mask);
  std::memcpy(&value, &shim::fibers[source].offered[turn], sizeof value);
  return value;
}

inline cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchTimeout) return "threads wait for lanes that never arrive";
  if (error == cudaErrorIllegalInstruction) return "a shuffle reads a lane outside its mask";
  return error == cudaErrorLaunchFailure ? "the kernel trapped" : "the launch's shape is invalid";
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* launch, void (*kernel)(Job),
                               const Job& job) {
  const unsigned threads = launch->blockDim.x;
  if (launch->gridDim.x == 0 || threads == 0 || threads > 1024 || threads % shim::kWarp != 0) {
    return cudaErrorInvalidConfiguration;
  }
  shim::kernel = [&] { kernel(job); };
  shim::status = cudaSuccess;
  for (unsigned block = launch->gridDim.x; block-- > 0;) {  // blocks have no order
    blockIdx = {block, 0, 0};
    for (unsigned first = 0; first < threads; first += shim::kWarp) shim::run_warp(first);
  }
  return shim::status;
}
