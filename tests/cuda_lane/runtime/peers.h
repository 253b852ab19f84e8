// The links between the ranks of one NCCL communicator: a Unix socket for each pair.
//
// Note [Matching]
// A call sends one message to each rank that it involves, with or without data, and is over once it
// has had the matching message from each. So both sides see a mismatch. The messages of one group
// of calls travel together, so a rank that has heard from a peer knows all that the peer waits for.
//
// Note [Lost peers]
// NCCL's kernel spins until its peer's data comes, or its own communicator is aborted. If the peer
// is on the same host, nothing tells it that the peer has gone. A closed network connection does
// show, but only in ncclCommGetAsyncError: the kernel still spins.
#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace stand_in {

struct NcclError : std::runtime_error {
  NcclError(ncclResult_t result, const std::string& message)
      : std::runtime_error(message), result(result) {}
  ncclResult_t result;
};

// Calls match in order within a role: a collective a collective, and a send a receive.
enum class Role : char { collective, send, receive };

struct Message {
  Role role;
  std::string signature;  // what the two calls must agree on, in words
  std::string data;
  size_t launch = 0;  // how many launches its process had made, on all communicators; 0 if none
};

class Peers {
 public:
  // Returns once every rank that was given `name` has joined.
  Peers(const std::string& name, int size, int rank);

  [[nodiscard]] int size() const { return static_cast<int>(links_.size()); }
  [[nodiscard]] int rank() const { return rank_; }

  // Whether the peer is on another host: see Note [Lost peers].
  void set_remote(int peer, bool remote) { links_[peer].remote = remote; }

  void post(int peer, const std::vector<Message>& group);

  // Waits for the peer's answers to a posted group, and returns their data in the group's order.
  std::vector<std::string> collect(int peer, const std::vector<Message>& group);

  // The first error that a call has met.
  [[nodiscard]] std::optional<NcclError> error();

  // Throws if `fail` has been called.
  void check();

  // Ends this rank's calls, present and future, with the error, and hangs up. For any thread.
  void fail(const NcclError& error);

  // Frees the sockets and threads of a communicator that has failed, once no call is left on it.
  void release();

 private:
  struct Link {
    int socket = -1;
    int process = 0;
    std::thread reader;  // keeps the socket drained, so that two ranks may write at once
    std::deque<Message> inbox;
    bool closed = false, remote = false;
  };

  void read_until_closed(Link& link);

  int rank_;
  std::vector<Link> links_;  // by rank; a rank's link to itself has no socket
  std::optional<NcclError> error_;
  bool failed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace stand_in
