// Making and ending communicators, and carrying out groups of calls.
#include "communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <sstream>
#include <utility>

#include "backlog.h"
#include "runtime.h"

namespace stand_in {
namespace {

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;
thread_local std::vector<ncclComm_t> grouped_aborts;
thread_local std::string last_error;

// Everything is posted before anything is awaited, so the calls of a group may be in any order.
void carry_out(const std::vector<Call>& calls, size_t launch) {
  using Link = std::pair<Peers*, int>;
  std::map<Link, std::vector<Message>> groups;
  std::vector<std::vector<int>> partners;  // of each call
  for (const Call& call : calls) {
    call.comm->peers.check();
    partners.emplace_back();
    for (auto& [peer, message] : call.messages()) {
      message.launch = launch;
      groups[{&call.comm->peers, peer}].push_back(std::move(message));
      partners.back().push_back(peer);
    }
  }
  std::map<Link, std::vector<std::string>> answers;
  for (const auto& [link, group] : groups) link.first->post(link.second, group);
  for (const auto& [link, group] : groups) answers[link] = link.first->collect(link.second, group);
  std::map<Link, size_t> taken;
  for (size_t index = 0; index < calls.size(); ++index) {
    Peers& peers = calls[index].comm->peers;
    Received received(peers.size());
    for (const int peer : partners[index]) {
      received[peer] = std::move(answers[{&peers, peer}][taken[{&peers, peer}]++]);
    }
    calls[index].finish(received);
  }
}

void launch(std::vector<Call> calls) {
  static size_t launches = 0;
  const Lock lock(state_mutex);  // so that the streams and the backlog have one order
  Launch launch;
  for (const Call& call : calls) {
    place_on_stream(launch, call.stream);
    launch.spans.insert(launch.spans.end(), call.spans.begin(), call.spans.end());
    launch.communicators.push_back(call.comm);
  }
  queue(std::move(launch), [calls = std::move(calls), number = ++launches] {
    try {
      carry_out(calls, number);
    } catch (const NcclError& error) {  // the outputs stay as they were
      for (const Call& call : calls) call.comm->peers.fail(error);
    }
  });
}

void end_group() {
  if (group_depth == 0) throw NcclError(ncclInvalidUsage, "ncclGroupEnd without a group");
  if (--group_depth > 0) return;
  // An aborted launch still waits for its turn, which may be behind another communicator's.
  for (ncclComm_t comm : std::exchange(grouped_aborts, {})) {
    wait_for_launches_of(comm);
    comm->peers.release();
  }
  if (grouped_calls.empty()) return;
  count("collectives");  // NCCL launches a group as one kernel
  std::vector<Call> calls = std::exchange(grouped_calls, {});
  if (!cards_are_idle()) launch(std::move(calls));
}

// Every rank's `text`, by rank. The host waits for it, as it does while NCCL connects.
Received share(ncclComm_t comm, const char* function, const std::string& text) {
  std::map<int, Message> messages;
  for (int peer = 0; peer < comm->peers.size(); ++peer) {
    messages[peer] = {Role::collective, function, text};
  }
  Received texts;
  wait_for_launches_of(comm);
  carry_out({{.comm = comm,
              .messages = [&] { return messages; },
              .finish = [&](const Received& received) { texts = received; }}},
            0);
  return texts;
}

std::string unique_name() {
  std::random_device random;
  return std::to_string(random()) + "-" + std::to_string(random());
}

ncclComm* join(const std::string& name, int size, int rank, int card) {
  auto* comm = new ncclComm{{name, size, rank}, card};
  // As with real NCCL, ranks on one machine pass for separate nodes by setting NCCL_HOSTID.
  const char* setting = getenv("NCCL_HOSTID");
  const std::string host = (setting ? setting : "") + std::string(" ");
  const Received places =
      share(comm, "ncclCommInitRank", host + std::to_string(physical_card(card)));
  if (std::set(places.begin(), places.end()).size() < places.size()) {
    throw NcclError(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one card");
  }
  for (int peer = 0; peer < size; ++peer) {
    comm->peers.set_remote(peer, !places[peer].starts_with(host));
  }
  count("communicators");
  return comm;
}

// The communicator of the ranks that gave this colour, in the order of their keys.
ncclComm* split(ncclComm& parent, int colour, int key) {
  const std::string wish = std::to_string(colour) + " " + std::to_string(key) + " " + unique_name();
  const Received wishes = share(&parent, "ncclCommSplit", wish);
  if (colour == NCCL_SPLIT_NOCOLOR) return nullptr;

  struct Member {
    int colour, key, old_rank;
    std::string proposed_name;
  };
  std::vector<Member> members;
  for (int rank = 0; rank < parent.peers.size(); ++rank) {
    Member member{.old_rank = rank};
    std::istringstream(wishes[rank]) >> member.colour >> member.key >> member.proposed_name;
    if (member.colour == colour) members.push_back(member);
  }
  std::ranges::stable_sort(members, {}, &Member::key);
  const auto own = std::ranges::find(members, parent.peers.rank(), &Member::old_rank);
  return join(members[0].proposed_name, members.size(), own - members.begin(), parent.card);
}

}  // namespace

void submit(Call call) {
  ncclGroupStart();
  grouped_calls.push_back(std::move(call));
  end_group();
}

ncclResult_t guarded(const std::function<void()>& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const NcclError& error) {
    last_error = error.what();
    return error.result;
  }
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  *result = guarded([&] {
    if (const auto error = comm->peers.error()) throw *error;
  });
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%s", unique_name().c_str());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return guarded([&] { *comm = join(id.internal, size, rank, current_card()); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* comm,
                           ncclConfig_t*) {
  return guarded([&] { *comm = split(*parent, colour, key); });
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->peers.size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->peers.rank();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  wait_for_launches_of(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  comm->peers.fail({ncclInvalidUsage, "the communicator was aborted or destroyed"});
  ncclGroupStart();
  grouped_aborts.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  wait_for_launches_of(comm);
  return ncclCommAbort(comm);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return guarded(end_group); }

}  // extern "C"
}  // namespace stand_in
