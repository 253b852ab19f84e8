// Making and ending communicators, and carrying out groups of calls.
#include "communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <sstream>
#include <utility>

#include "runtime.h"

namespace stand_in {
namespace {

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;
thread_local std::string last_error;

// Everything is posted before anything is awaited, so the calls of a group may be in any order.
void carry_out(std::vector<Call> calls) {
  using Link = std::pair<Peers*, int>;
  std::map<Link, std::vector<Message>> groups;
  for (Call& call : calls) {
    for (auto& [peer, message] : call.messages) {
      groups[{call.peers.get(), peer}].push_back(std::move(message));
    }
  }
  std::map<Link, std::vector<std::string>> answers;
  try {
    for (const auto& [link, group] : groups) link.first->post(link.second, group);
    for (const auto& [link, group] : groups)
      answers[link] = link.first->collect(link.second, group);
  } catch (const NcclError&) {
    for (const Call& call : calls) call.peers->hang_up();  // or the other ranks would wait on
    throw;
  }
  std::map<Link, size_t> taken;
  for (const Call& call : calls) {
    Received received(call.peers->size());
    for (const auto& [peer, message] : call.messages) {
      const Link link{call.peers.get(), peer};
      received[peer] = std::move(answers[link][taken[link]++]);
    }
    call.finish(received);
  }
}

void end_group() {
  if (group_depth == 0) throw NcclError(ncclInvalidUsage, "ncclGroupEnd without a group");
  if (--group_depth > 0 || grouped_calls.empty()) return;
  count("collectives");  // NCCL launches a group as one kernel
  std::vector<Call> calls = std::exchange(grouped_calls, {});
  if (!cards_are_idle()) carry_out(std::move(calls));
}

// Every rank's `text`, by rank.
Received share(const std::shared_ptr<Peers>& peers, const char* function, const std::string& text) {
  Received texts;
  Call call{peers, {}, [&](const Received& received) { texts = received; }};
  for (int peer = 0; peer < peers->size(); ++peer) {
    call.messages[peer] = {Role::collective, function, text};
  }
  carry_out({call});
  return texts;
}

std::string unique_name() {
  std::random_device random;
  return std::to_string(random()) + "-" + std::to_string(random());
}

ncclComm* join(const std::string& name, int size, int rank, int card) {
  auto peers = std::make_shared<Peers>(name, size, rank);
  // As with real NCCL, ranks on one machine pass for separate nodes by setting NCCL_HOSTID.
  const char* host = getenv("NCCL_HOSTID");
  const std::string place = (host ? host : "") + (" " + std::to_string(physical_card(card)));
  const Received places = share(peers, "ncclCommInitRank", place);
  if (std::set(places.begin(), places.end()).size() < places.size()) {
    throw NcclError(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one card");
  }
  count("communicators");
  return new ncclComm{peers, card};
}

// The communicator of the ranks that gave this colour, in the order of their keys.
ncclComm* split(const ncclComm& parent, int colour, int key) {
  const std::string wish = std::to_string(colour) + " " + std::to_string(key) + " " + unique_name();
  const Received wishes = share(parent.peers, "ncclCommSplit", wish);
  if (colour == NCCL_SPLIT_NOCOLOR) return nullptr;

  struct Member {
    int colour, key, old_rank;
    std::string proposed_name;
  };
  std::vector<Member> members;
  for (int rank = 0; rank < parent.peers->size(); ++rank) {
    Member member{.old_rank = rank};
    std::istringstream(wishes[rank]) >> member.colour >> member.key >> member.proposed_name;
    if (member.colour == colour) members.push_back(member);
  }
  std::ranges::stable_sort(members, {}, &Member::key);
  const auto own = std::ranges::find(members, parent.peers->rank(), &Member::old_rank);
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

// A call has finished when it returns, so its own result carries any error.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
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
  *size = comm->peers->size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->peers->rank();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }  // nothing is left to flush

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr) comm->peers->hang_up();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return guarded(end_group); }

}  // extern "C"
}  // namespace stand_in
