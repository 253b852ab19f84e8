// An NCCL communicator, and the one form in which every call on it is carried out.
#pragma once

#include <functional>
#include <map>

#include "peers.h"
#include "runtime.h"

// The handle that nccl.h declares. It is never freed, since one thread may abort a communicator
// while another makes a call on it.
struct ncclComm {
  stand_in::Peers peers;
  int card;
};

namespace stand_in {

// By rank. The data is empty for a rank that sent none, or that the call does not involve.
using Received = std::vector<std::string>;

struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  std::vector<Span> spans;
  // By the rank that each goes to, which may be this one. It is asked when the call's turn comes.
  std::function<std::map<int, Message>()> messages;
  std::function<void(const Received&)> finish;
};

// Queues the call now or, inside ncclGroupStart, at the matching ncclGroupEnd: see Note [Queued
// calls]. On idle cards it is only counted.
void submit(Call call);

// Runs the body of one of NCCL's functions, and turns an NcclError into its result.
ncclResult_t guarded(const std::function<void()>& body);

}  // namespace stand_in
