// Sends a job to the kernels of the right target, with the GIL released.
#pragma once

#include <cstdlib>
#include <string_view>
#include <tuple>

#include "common/tensor.h"

namespace zeropp {

inline bool cpu_runs(std::string_view instruction_set) {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (instruction_set == "avx2") return avx2;
  if (instruction_set == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return instruction_set == "portable";
}

inline std::string_view instruction_set() {
  const char* best = cpu_runs("avx512") ? "avx512" : cpu_runs("avx2") ? "avx2" : "portable";
  const char* forced = std::getenv("ZEROPP_ISA");
  if (forced == nullptr || *forced == '\0') return best;
  require(cpu_runs(forced),
          "ZEROPP_ISA is {!r}, which this CPU does not run. The names are avx512, avx2 and "
          "portable; unset it to use {}.",
          forced, best);
  return forced;
}

// One call from Python: where it runs, and so where its tensors must be.
class Call {
 public:
  using Where = std::tuple<int, int, uintptr_t>;  // the fields of Place

  explicit Call(const Where& where)
      : place_{std::get<0>(where), std::get<1>(where), std::get<2>(where)} {
    require(place_.threads > 0, "threads is {}, and must be at least 1.", place_.threads);
  }

  [[nodiscard]] bool on_cpu() const { return place_.device < 0; }

  [[nodiscard]] Tensor tensor(py::handle capsule, const char* name) const {
    return {capsule, name, place_.device};
  }

  template <class Job>
  void launch(const Job& job) const {
    if (job.items == 0) return;
    const auto kernel = choose<Job>();
    const char* error = nullptr;
    {
      const py::gil_scoped_release released;
      error = kernel(job, place_);
    }
    require(error == nullptr, "A CUDA kernel failed: {}. Run `zeropp report`.", error);
  }

  // Puts an entry in a job's table, launching what is there first if it is full.
  template <class Job, class Entry>
  void append(Job& job, const Entry& entry, int64_t size) const {
    if (size == 0) return;
    if (job.table.count == Table<Entry>::kCapacity) {
      launch(job);
      job.table.count = 0;
      job.items = 0;
    }
    job.items = checked_items(int64_t{job.items} + groups_covering(size));
    job.table.ends[job.table.count] = job.items;
    job.table.entries[job.table.count++] = entry;
  }

 private:
  template <class Job>
  [[nodiscard]] auto choose() const -> const char* (*)(const Job&, const Place&) {
#ifdef ZPP_CUDA
    return run<Target::cuda, Job>;
#else
    require(on_cpu(), "A CPU op was given tensors on a GPU.");
    [[maybe_unused]] const std::string_view name = instruction_set();
#ifdef __x86_64__
    if (name == "avx512") return run<Target::avx512, Job>;
    if (name == "avx2") return run<Target::avx2, Job>;
#endif
    return run<Target::portable, Job>;
#endif
  }

  Place place_;
};

}  // namespace zeropp
