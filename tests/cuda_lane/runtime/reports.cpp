// What the stand-in tells the tests: counters for each process, and one log of faults for the run.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "runtime.h"

namespace stand_in {
namespace {

auto& counters = *new std::map<std::string, long>;

// Written at once, so that a rank that is killed later has still told of its faults.
void write_to_log(const std::string& line) {
  fprintf(stderr, "CUDA lane: %s\n", line.c_str());
  const char* folder = getenv("CUDA_LANE_RUN");
  FILE* log = folder ? fopen((std::string(folder) + "/faults").c_str(), "a") : nullptr;
  if (log == nullptr) abort();  // a fault must never go unseen
  fprintf(log, "%s\n", line.c_str());
  fclose(log);
}

}  // namespace

void count(const char* counter, long amount) {
  const Lock lock(state_mutex);
  counters[counter] += amount;
}

void report_fault(const std::string& message) {
  count("faults");
  const char* rank = getenv("RANK");
  const std::string who =
      rank ? "rank " + std::string(rank) : "process " + std::to_string(getpid());
  write_to_log(who + ": " + message);
}

extern "C" {

long stand_in_counter(const char* counter) {
  const Lock lock(state_mutex);
  return counters[counter];
}

void stand_in_count(const char* counter, long amount) { count(counter, amount); }

void stand_in_locate_fault(const char* place) { write_to_log(std::string("  near ") + place); }

}  // extern "C"
}  // namespace stand_in
