// An NCCL communicator, and the one form in which every call on it is carried out.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "peers.h"

// The handle that nccl.h declares. An abort frees it while another thread may be in a call.
struct ncclComm {
  std::shared_ptr<stand_in::Peers> peers;
  int card;
};

namespace stand_in {

// By rank. The data is empty for a rank that sent none, or that the call does not involve.
using Received = std::vector<std::string>;

struct Call {
  std::shared_ptr<Peers> peers;
  std::map<int, Message> messages;  // by the rank that each goes to, which may be this one
  std::function<void(const Received&)> finish;
};

// Carries the call out now or, inside ncclGroupStart, at the matching ncclGroupEnd. On idle
// cards it is only counted.
void submit(Call call);

// Runs the body of one of NCCL's functions, and turns an NcclError into its result.
ncclResult_t guarded(const std::function<void()>& body);

}  // namespace stand_in
