// The links between the ranks of one NCCL communicator: a Unix socket for each pair.
//
// Note [Matching]
// A call sends one message to each rank that it involves, with or without data, and returns once it
// has had the matching message from each. So both sides see a mismatch. The messages of one group
// of calls travel together, so a rank that has heard from a peer knows all that the peer waits for.
#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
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
};

class Peers {
 public:
  // Returns once every rank that was given `name` has joined.
  Peers(const std::string& name, int size, int rank);
  ~Peers();

  [[nodiscard]] int size() const { return static_cast<int>(links_.size()); }
  [[nodiscard]] int rank() const { return rank_; }

  void post(int peer, const std::vector<Message>& group);

  // Waits for the peer's answers to a posted group, and returns their data in the group's order.
  std::vector<std::string> collect(int peer, const std::vector<Message>& group);

  // Ends every wait, here and at the peers, with an error. Any thread may call it.
  void hang_up();

 private:
  struct Link {
    int socket = -1;
    std::thread reader;  // keeps the socket drained, so that two ranks may write at once
    std::deque<Message> inbox;
    bool closed = false;
  };

  void read_until_closed(Link& link);

  int rank_;
  std::vector<Link> links_;  // by rank; a rank's link to itself has no socket
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace stand_in
