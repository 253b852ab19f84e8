// Runs a job on the CPU. Items are independent, so the thread count never changes a result.
#pragma once

#include <omp.h>

#include "cpu/lanes.h"

namespace zeropp {
inline namespace ZPP_ISA {

// The job is a copy, so that the compiler knows that no store changes it.
template <class Job>
__attribute__((flatten)) void process_range(const Job job, uint32_t begin, uint32_t end) {
  for (uint32_t item = begin; item < end; item += kBatch) {
    process(job, Batch{item, end - item < kBatch ? end - item : kBatch});
  }
}

}  // namespace ZPP_ISA

template <Target target, class Job>
const char* run(const Job& job, const Place& place) {
  constexpr uint32_t kWorthWakingThreads = 256;
#pragma omp parallel num_threads(place.threads) if (job.items >= kWorthWakingThreads)
  {
    const uint64_t items = job.items;
    const int thread = omp_get_thread_num();
    const int threads = omp_get_num_threads();
    process_range(job, items * thread / threads, items * (thread + 1) / threads);
  }
  return nullptr;
}

}  // namespace zeropp
