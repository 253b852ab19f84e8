#include "backlog.h"

#include <condition_variable>
#include <cstdlib>
#include <list>
#include <map>
#include <thread>

namespace stand_in {
namespace {

struct Queued : Launch {
  bool started = false;

  [[nodiscard]] bool precedes(const Clock& clock) const {
    return std::ranges::any_of(marks, [&](Mark mark) { return clock.has_reached(mark); });
  }

  [[nodiscard]] bool uses(ncclComm_t communicator) const {
    return std::ranges::find(communicators, communicator) != communicators.end();
  }
};

auto& backlog = *new std::list<Queued>;  // in the order of launching
auto& changed = *new std::condition_variable_any;
auto& latest_launches = *new std::map<ncclComm_t, Mark>;
bool kernels_run_ahead = false;

// NCCL then starts the launches of all communicators in the order in which the host made them.
// It reads the variable only once.
bool order_is_implicit() {
  static const char* const setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  static const bool implicit = setting != nullptr && atoi(setting) != 0;
  return implicit;
}

void wait_until(const std::function<bool()>& condition) {
  std::unique_lock lock(state_mutex);
  changed.wait(lock, condition);
}

void wait_while_any(const std::function<bool(const Queued&)>& is_in_the_way) {
  wait_until([&] { return std::ranges::none_of(backlog, is_in_the_way); });
}

bool holds_back(const Queued& earlier, const Queued& later) {
  return earlier.precedes(later.after) || (order_is_implicit() && !earlier.started) ||
         std::ranges::any_of(later.communicators, [&](auto each) { return earlier.uses(each); });
}

void run_in_turn(std::list<Queued>::iterator launch, const std::function<void()>& work) {
  wait_until([&] {
    launch->started = std::none_of(backlog.begin(), launch, [&](const Queued& earlier) {
      return holds_back(earlier, *launch);
    });
    return launch->started;
  });
  changed.notify_all();
  work();
  const Lock lock(state_mutex);
  backlog.erase(launch);
  changed.notify_all();
}

// Two cards may start such launches in opposite orders, and each then keeps the other's waiting.
void count_if_unordered(const Queued& launch) {
  for (ncclComm_t own : launch.communicators) latest_launches[own] = launch.marks.front();
  const bool unordered = std::ranges::any_of(latest_launches, [&](const auto& latest) {
    return !launch.uses(latest.first) && !launch.after.has_reached(latest.second);
  });
  if (unordered && !order_is_implicit()) count("unordered_collectives");
}

}  // namespace

void queue(Launch launch, std::function<void()> work) {
  const Lock lock(state_mutex);
  const auto queued = backlog.insert(backlog.end(), {std::move(launch)});
  count_if_unordered(*queued);
  std::thread(run_in_turn, queued, std::move(work)).detach();
}

bool is_ready(const Clock& clock) {
  const Lock lock(state_mutex);
  return std::ranges::none_of(backlog, [&](const Queued& each) { return each.precedes(clock); });
}

void wait_until_ready(const Clock& clock) {
  wait_until([&] { return is_ready(clock); });
}

void wait_for_bytes(const Clock& clock, const Span& span) {
  wait_while_any([&](const Queued& launch) {
    return !kernels_run_ahead && launch.precedes(clock) &&
           std::ranges::any_of(launch.spans, [&](Span its) { return its.conflicts_with(span); });
  });
}

void wait_for_launches_of(ncclComm_t communicator) {
  wait_while_any([&](const Queued& launch) { return launch.uses(communicator); });
  const Lock lock(state_mutex);
  latest_launches.erase(communicator);
}

extern "C" void stand_in_run_ahead(bool allowed) {
  const Lock lock(state_mutex);
  kernels_run_ahead = allowed;
}

}  // namespace stand_in
