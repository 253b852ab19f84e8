#include "peers.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <utility>

#include "runtime.h"

namespace stand_in {
namespace {

using Time = std::chrono::steady_clock;
constexpr int kRetryMilliseconds = 5;

Time::time_point deadline_from_now() {
  const char* seconds = getenv("CUDA_LANE_NCCL_SECONDS");
  return Time::now() + std::chrono::seconds(seconds ? atoi(seconds) : 120);
}

NcclError too_late(const std::string& what) {
  return {ncclSystemError, what + " within CUDA_LANE_NCCL_SECONDS"};
}

// ---- Bytes on a socket. A failed write is ignored: the wait for the answer reports it.

void write_bytes(int socket, const void* bytes, size_t size) {
  for (const char* next = static_cast<const char*>(bytes); size > 0;) {
    const ssize_t sent = send(socket, next, size, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return;
    next += sent;
    size -= sent;
  }
}

struct Closed {};

void read_bytes(int socket, void* bytes, size_t size) {
  for (char* next = static_cast<char*>(bytes); size > 0;) {
    const ssize_t got = recv(socket, next, size, 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) throw Closed{};
    next += got;
    size -= got;
  }
}

void write_number(int socket, size_t number) { write_bytes(socket, &number, sizeof number); }

size_t read_number(int socket) {
  size_t number = 0;
  read_bytes(socket, &number, sizeof number);
  return number;
}

void write_text(int socket, const std::string& text) {
  write_number(socket, text.size());
  write_bytes(socket, text.data(), text.size());
}

std::string read_text(int socket) {
  std::string text(read_number(socket), '\0');
  read_bytes(socket, text.data(), text.size());
  return text;
}

// ---- Meeting. Each rank listens at a path in the run's folder, and calls the ranks below it.

struct Address : sockaddr_un {
  Address(const std::string& name, int rank) : sockaddr_un{AF_UNIX, {}} {
    snprintf(sun_path, sizeof sun_path, "%s/%s.%d", getenv("CUDA_LANE_RUN"), name.c_str(), rank);
  }
  [[nodiscard]] const sockaddr* generic() const { return reinterpret_cast<const sockaddr*>(this); }
};

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// The socket that leads to each other rank.
std::vector<int> meet(const std::string& name, int size, int rank) {
  const auto deadline = deadline_from_now();
  const Address own(name, rank);
  const int listener = new_socket();
  if (bind(listener, own.generic(), sizeof own) != 0 || listen(listener, size) != 0) {
    throw NcclError(ncclSystemError, std::string("cannot listen at ") + own.sun_path);
  }
  const auto check_deadline = [&] {
    if (Time::now() > deadline) throw too_late("not every rank joined the communicator");
  };
  std::vector<int> sockets(size, -1);
  for (int peer = 0; peer < rank; ++peer) {
    sockets[peer] = new_socket();
    while (connect(sockets[peer], Address(name, peer).generic(), sizeof own) != 0) {
      check_deadline();
      poll(nullptr, 0, kRetryMilliseconds);
    }
    write_number(sockets[peer], rank);
  }
  for (int callers = size - 1 - rank; callers > 0; --callers) {
    for (pollfd waiting{listener, POLLIN, 0}; poll(&waiting, 1, kRetryMilliseconds) <= 0;) {
      check_deadline();
    }
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    try {
      sockets.at(read_number(socket)) = socket;
    } catch (const Closed&) {
      throw NcclError(ncclRemoteError, "a rank exited while joining the communicator");
    }
  }
  close(listener);
  unlink(own.sun_path);
  return sockets;
}

// ---- Matching.

Role counterpart(Role role) {
  if (role == Role::collective) return role;
  return role == Role::send ? Role::receive : Role::send;
}

std::string describe(const Message& message) {
  if (message.role == Role::collective) return message.signature;
  return (message.role == Role::send ? "ncclSend" : "ncclRecv") + message.signature;
}

// Real NCCL would hang or corrupt memory, so this is a fault even if the caller catches the error.
NcclError mismatch(const Message& ours, const Message& theirs, int peer) {
  const std::string text = "mismatched NCCL calls: " + describe(ours) + " here, but " +
                           describe(theirs) + " on rank " + std::to_string(peer);
  report_fault(text);
  return {ncclInvalidUsage, text};
}

// NCCL requires every rank to launch the calls of different communicators in one order, with or
// without NCCL_LAUNCH_ORDER_IMPLICIT. On separate streams another order may work for a long time.
void check_launch_order(const Peers& peers, int process, const Message& ours,
                        const Message& theirs) {
  struct Match {
    const Peers* peers;
    size_t ours, theirs;
    std::string call;
  };
  constexpr size_t kRemembered = 256;
  static auto& by_process = *new std::map<int, std::deque<Match>>;
  if (ours.launch == 0) return;
  const Lock lock(state_mutex);
  std::deque<Match>& matches = by_process[process];
  const auto crossed = std::ranges::find_if(matches, [&](const Match& other) {
    return other.peers != &peers && ((other.ours < ours.launch && other.theirs > theirs.launch) ||
                                     (other.ours > ours.launch && other.theirs < theirs.launch));
  });
  if (crossed != matches.end()) {
    report_fault("two ranks launched " + describe(ours) + " and " + crossed->call +
                 " on two communicators in opposite orders, which can deadlock");
  }
  matches.push_back({&peers, ours.launch, theirs.launch, describe(ours)});
  if (matches.size() > kRemembered) matches.pop_front();
}

}  // namespace

Peers::Peers(const std::string& name, int size, int rank) : rank_(rank), links_(size) {
  const std::vector<int> sockets = meet(name, size, rank);
  for (int peer = 0; peer < size; ++peer) {
    Link& link = links_[peer];
    link.socket = sockets[peer];
    if (peer == rank) continue;
    write_number(link.socket, getpid());
    try {
      link.process = static_cast<int>(read_number(link.socket));
    } catch (const Closed&) {
      throw NcclError(ncclRemoteError, "a rank exited while joining the communicator");
    }
  }
  for (Link& link : links_) {
    if (link.socket >= 0) link.reader = std::thread([this, &link] { read_until_closed(link); });
  }
}

std::optional<NcclError> Peers::error() {
  const std::lock_guard lock(mutex_);
  return error_;
}

void Peers::check() {
  const std::lock_guard lock(mutex_);
  if (failed_) throw *error_;
}

void Peers::fail(const NcclError& error) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(failed_, true)) return;
  if (!error_) error_ = error;
  for (const Link& link : links_) shutdown(link.socket, SHUT_RDWR);
  changed_.notify_all();
}

void Peers::release() {
  for (Link& link : links_) {
    if (!link.reader.joinable()) continue;
    link.reader.join();
    close(link.socket);
    link.inbox.clear();
  }
}

void Peers::post(int peer, const std::vector<Message>& group) {
  Link& link = links_[peer];
  if (peer == rank_) {
    const std::lock_guard lock(mutex_);
    link.inbox.insert(link.inbox.end(), group.begin(), group.end());
    return;
  }
  write_number(link.socket, group.size());
  for (const Message& message : group) {
    write_number(link.socket, static_cast<size_t>(message.role));
    write_number(link.socket, message.launch);
    write_text(link.socket, message.signature);
    write_text(link.socket, message.data);
  }
}

void Peers::read_until_closed(Link& link) {
  try {
    while (true) {
      std::vector<Message> group(read_number(link.socket));
      for (Message& message : group) {
        message.role = static_cast<Role>(read_number(link.socket));
        message.launch = read_number(link.socket);
        message.signature = read_text(link.socket);
        message.data = read_text(link.socket);
      }
      const std::lock_guard lock(mutex_);
      std::move(group.begin(), group.end(), std::back_inserter(link.inbox));
      changed_.notify_all();
    }
  } catch (const Closed&) {
    const std::lock_guard lock(mutex_);
    link.closed = true;
    changed_.notify_all();
  }
}

std::vector<std::string> Peers::collect(int peer, const std::vector<Message>& group) {
  const auto deadline = deadline_from_now();
  const std::string who = "rank " + std::to_string(peer);
  Link& link = links_[peer];
  std::vector<std::string> answers(group.size());
  std::vector<size_t> unanswered(group.size());
  for (size_t index = 0; index < group.size(); ++index) unanswered[index] = index;

  const auto take_answer = [&](size_t index) {
    const Message& ours = group[index];
    const auto theirs = std::ranges::find(link.inbox, counterpart(ours.role), &Message::role);
    if (theirs == link.inbox.end()) return false;
    if (theirs->signature != ours.signature) throw mismatch(ours, *theirs, peer);
    check_launch_order(*this, link.process, ours, *theirs);
    answers[index] = std::move(theirs->data);
    link.inbox.erase(theirs);
    return true;
  };

  std::unique_lock lock(mutex_);
  while (true) {
    std::erase_if(unanswered, take_answer);
    if (unanswered.empty()) return answers;
    const Message& waiting = group[unanswered.front()];
    // The peer waits for a call that we have not made, as we do for it. See Note [Matching].
    if (!link.inbox.empty()) throw mismatch(waiting, link.inbox.front(), peer);
    if (failed_) throw *error_;
    if (link.closed) {
      const NcclError lost(ncclRemoteError, who + " exited, or aborted the communicator");
      if (waiting.launch == 0) throw lost;        // the hosts talk by sockets as they connect
      if (link.remote && !error_) error_ = lost;  // see Note [Lost peers]
    }
    if (Time::now() > deadline) {
      const NcclError late = too_late(who + " did not answer " + describe(waiting));
      report_fault(late.what());  // the real one would wait for ever
      throw late;
    }
    changed_.wait_until(lock, deadline);
  }
}

}  // namespace stand_in
