// Runs a job on the CPU. Items are independent, so the thread count never changes a result.
#pragma once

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
  const uint64_t items = job.items;
  const int parts = items < kWorthWakingThreads ? 1 : place.threads;
#pragma omp parallel for num_threads(parts)
  for (int part = 0; part < parts; ++part) {
    process_range(job, items * part / parts, items * (part + 1) / parts);
  }
  return nullptr;
}

}  // namespace zeropp
