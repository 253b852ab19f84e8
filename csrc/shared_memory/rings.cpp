// The native half of zeropp/comm/shared_memory.py: a byte ring for each ordered pair of ranks.
//
// All atomics are sequentially consistent. A rank says that it waits and then looks at the ring;
// its peer moves in the ring and then looks at who waits. A weaker order lets each miss the other.
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "common/tensor.h"

namespace zeropp {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uint64_t kLine = 64;                    // headers and payloads start on a cache line
constexpr uint64_t kChunk = 256 << 10;            // copied before the peer is told
constexpr std::chrono::microseconds kSpin{20};    // about what it costs to sleep and be woken
constexpr std::chrono::milliseconds kSlice{100};  // between looks for dead peers and for Ctrl-C

static_assert(std::atomic<uint64_t>::is_always_lock_free, "processes share these atomics");

struct Header {
  int64_t tag;
  uint64_t bytes;
};

// One side of a ring. Only its own rank writes it.
struct alignas(2 * kLine) End {
  std::atomic<uint64_t> position;  // bytes so far, in whole lines
  std::atomic<bool> waiting;
};

struct Ring {
  End writer, reader;
};

// What a rank sleeps on, whichever rings it waits for.
struct alignas(2 * kLine) Bell {
  std::atomic<uint32_t> armed;

  void ring() {
    if (armed.exchange(0)) syscall(SYS_futex, &armed, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  void sleep(std::chrono::nanoseconds under_a_second) {
    const timespec limit{0, under_a_second.count()};
    syscall(SYS_futex, &armed, FUTEX_WAIT, 1, &limit, nullptr, 0);
  }
};

[[noreturn]] void raise_errno() {
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

// The node's file: the bells, the rings' ends, then their bytes. All zeros is a valid start.
// Each rank locks one byte. The kernel drops that lock with the rank, and no fork inherits it.
class Region {
 public:
  const int first, count, rank;  // the node's first global rank, its size, and this global rank
  const uint64_t capacity;       // of each ring
  std::atomic<bool> closed{false};

  Region(int fd, int first, int count, int rank, uint64_t capacity)
      : first(first), count(count), rank(rank), capacity(capacity), fd_(fd) {
    flock own = lock_of(rank);
    if (ftruncate(fd, static_cast<off_t>(size())) == 0 && fcntl(fd, F_SETLK, &own) == 0) {
      base_ = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    if (base_ != MAP_FAILED) return;
    const int cause = errno;
    close(fd);
    errno = cause;
    raise_errno();
  }

  Region(const Region&) = delete;

  ~Region() {
    munmap(base_, size());
    close(fd_);
  }

  [[nodiscard]] Bell& bell(int of) const { return static_cast<Bell*>(base_)[of - first]; }

  [[nodiscard]] Ring& ring(int from, int to) const { return rings()[pair(from, to)]; }

  [[nodiscard]] char* bytes(int from, int to) const {
    return reinterpret_cast<char*>(rings() + pairs()) + pair(from, to) * capacity;
  }

  [[nodiscard]] bool is_gone(int peer) const {
    flock theirs = lock_of(peer);
    return fcntl(fd_, F_GETLK, &theirs) == 0 && theirs.l_type == F_UNLCK;
  }

 private:
  static flock lock_of(int holder) {
    flock lock{};
    lock.l_type = F_WRLCK;
    lock.l_start = holder;
    lock.l_len = 1;
    return lock;
  }

  [[nodiscard]] Ring* rings() const { return reinterpret_cast<Ring*>(&bell(first + count)); }
  [[nodiscard]] size_t pairs() const { return static_cast<size_t>(count) * (count - 1); }
  [[nodiscard]] size_t pair(int from, int to) const {
    return static_cast<size_t>(from - first) * (count - 1) + (to - first) - (to > from);
  }
  [[nodiscard]] size_t size() const {
    return count * sizeof(Bell) + pairs() * (sizeof(Ring) + capacity);
  }

  int fd_;
  void* base_ = MAP_FAILED;
};

struct Message {
  char* data;
  uint64_t bytes;
};

// The messages of one transfer to one peer, or from it.
class Stream {
 public:
  const int peer;
  const bool sends;
  std::vector<Message> messages;

  Stream(const Region& region, int peer, bool sends)
      : peer(peer), sends(sends), capacity_(region.capacity), peer_bell_(region.bell(peer)) {
    const int from = sends ? region.rank : peer, to = sends ? peer : region.rank;
    Ring& ring = region.ring(from, to);
    own_ = sends ? &ring.writer : &ring.reader;
    other_ = sends ? &ring.reader : &ring.writer;
    bytes_ = region.bytes(from, to);
  }

  [[nodiscard]] bool done() const { return next_ == messages.size(); }
  [[nodiscard]] bool can_advance() const { return !done() && available() > 0; }
  void set_waiting(bool waiting) { own_->waiting = waiting && !done(); }

  // Copies a chunk at most, so that all streams of a transfer move together.
  bool advance(int64_t tag) {
    if (!can_advance()) return false;
    uint64_t at = own_->position;
    for (const uint64_t end = at + std::min(available(), kChunk); at < end && !done();) {
      Message& message = messages[next_];
      const uint64_t offset = at % capacity_;
      if (past_header_) {
        const uint64_t bytes = std::min({message.bytes, end - at, capacity_ - offset});
        char* slot = bytes_ + offset;
        std::memcpy(sends ? slot : message.data, sends ? message.data : slot, bytes);
        message = {message.data + bytes, message.bytes - bytes};
        at += (bytes + kLine - 1) / kLine * kLine;
      } else {
        pass_header(*reinterpret_cast<Header*>(bytes_ + offset), {tag, message.bytes});
        at += kLine;
      }
      past_header_ = message.bytes > 0;
      if (!past_header_) ++next_;
    }
    own_->position = at;
    // Waking costs the peer a context switch, so wait until it has plenty to do.
    if (other_->waiting && (done() || capacity_ - available() >= capacity_ / 2)) peer_bell_.ring();
    return true;
  }

 private:
  // Room for a writer, unread bytes for a reader.
  [[nodiscard]] uint64_t available() const {
    return other_->position + (sends ? capacity_ : 0) - own_->position;
  }

  void pass_header(Header& in_ring, Header expected) const {
    if (sends) {
      in_ring = expected;
    } else if (in_ring.tag != expected.tag || in_ring.bytes != expected.bytes) {
      throw std::runtime_error("Rank " + std::to_string(peer) + " sent " + describe(in_ring) +
                               " where this rank expected " + describe(expected) + ".");
    }
  }

  static std::string describe(Header header) {
    return std::to_string(header.bytes) + " bytes with tag " + std::to_string(header.tag);
  }

  uint64_t capacity_;
  Bell& peer_bell_;
  End *own_, *other_;
  char* bytes_;
  size_t next_ = 0;
  bool past_header_ = false;
};

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // An exiting Python ends daemon threads by unwinding them, which from here would abort.
      while (true) pause();
    }
  }

 private:
  PyThreadState* thread_;
};

class Transfer {
 public:
  Transfer(std::shared_ptr<Region> region, int64_t tag) : region_(std::move(region)), tag_(tag) {}

  // `pairs` holds ranks, each with a DLPack capsule, bytes or a bytearray.
  void add(const py::list& pairs, bool sends) {
    for (const py::handle pair : pairs) {
      const auto [peer, buffer] = pair.cast<std::pair<int, py::handle>>();
      stream(peer, sends)
          .messages.push_back(PyCapsule_CheckExact(buffer.ptr()) ? tensor_memory(buffer)
                                                                 : buffer_memory(buffer, !sends));
    }
  }

  void run(Seconds patience) {
    last_progress_ = Clock::now();
    while (!run_slice(patience)) {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
  }

 private:
  Stream& stream(int peer, bool sends) {
    const Region& node = *region_;
    require(peer >= node.first && peer < node.first + node.count && peer != node.rank,
            "Rank {} is not a peer of rank {} on its host.", peer, node.rank);
    for (Stream& stream : streams_) {
      if (stream.peer == peer && stream.sends == sends) return stream;
    }
    return streams_.emplace_back(node, peer, sends);
  }

  static Message tensor_memory(py::handle capsule) {
    const int64_t elements = Tensor(capsule, "A message", -1).size();
    const auto& dl = *static_cast<DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (elements == 0) return {};
    int64_t dense_stride = 1;
    for (int dim = dl.ndim - 1; dl.strides != nullptr && dim >= 0; --dim) {
      require(dl.shape[dim] == 1 || dl.strides[dim] == dense_stride,
              "A message must be contiguous.");
      dense_stride *= dl.shape[dim];
    }
    return {static_cast<char*>(dl.data) + dl.byte_offset,
            static_cast<uint64_t>(elements) * dl.bits * dl.lanes / 8};
  }

  Message buffer_memory(py::handle buffer, bool writable) {
    auto view = std::make_unique<Py_buffer>();
    if (PyObject_GetBuffer(buffer.ptr(), view.get(), writable ? PyBUF_WRITABLE : PyBUF_SIMPLE)) {
      throw py::error_already_set();
    }
    const Py_buffer& held = *views_.emplace_back(view.release());
    return {static_cast<char*>(held.buf), static_cast<uint64_t>(held.len)};
  }

  // Returns whether all is done.
  bool run_slice(Seconds patience) {
    const WithoutGil released;
    for (const auto end = Clock::now() + kSlice;;) {
      bool moved = false;
      for (Stream& stream : streams_) moved |= stream.advance(tag_);
      if (std::all_of(streams_.begin(), streams_.end(), std::mem_fn(&Stream::done))) return true;
      if (region_->closed) throw std::runtime_error("Shared memory was closed during a transfer.");
      const auto now = Clock::now();
      if (moved) last_progress_ = now;
      if (now >= end) break;
      if (!moved && now - last_progress_ >= kSpin) sleep(end - now);
    }
    for (const Stream& stream : streams_) {
      if (stream.done()) continue;
      // In this order, since a peer may write its last message and leave at any moment.
      const bool gone = region_->is_gone(stream.peer);
      if (stream.can_advance()) continue;
      const std::string peer = "Rank " + std::to_string(stream.peer);
      if (gone) throw std::runtime_error(peer + " died or closed its shared memory.");
      if (Clock::now() - last_progress_ >= patience) {
        throw std::runtime_error(peer + " timed out in shared memory.");
      }
    }
    return false;
  }

  void sleep(std::chrono::nanoseconds limit) {
    Bell& bell = region_->bell(region_->rank);
    bell.armed = 1;
    for (Stream& stream : streams_) stream.set_waiting(true);
    if (!region_->closed &&
        std::none_of(streams_.begin(), streams_.end(), std::mem_fn(&Stream::can_advance))) {
      bell.sleep(limit);
    }
    for (Stream& stream : streams_) stream.set_waiting(false);
  }

  struct Release {
    void operator()(Py_buffer* view) const {
      PyBuffer_Release(view);
      delete view;
    }
  };

  std::shared_ptr<Region> region_;  // keeps the mapping through a `close` on another thread
  int64_t tag_;
  std::vector<Stream> streams_;
  std::vector<std::unique_ptr<Py_buffer, Release>> views_;  // a held bytearray cannot be resized
  Clock::time_point last_progress_;
};

// The GIL guards its members.
class Rings {
 public:
  // Takes over `fd`, even if it raises.
  Rings(int fd, int first, int count, int rank, uint64_t ring_bytes)
      : region_(std::make_shared<Region>(fd, first, count, rank, ring_bytes / kLine * kLine)) {}

  void transfer(const py::list& sends, const py::list& receives, int64_t tag, double seconds) {
    if (!region_) throw std::runtime_error("Shared memory is closed, or a transfer in it failed.");
    require(!busy_, "A transfer in shared memory began inside another.");
    Transfer transfer(region_, tag);
    transfer.add(sends, true);
    transfer.add(receives, false);
    busy_ = true;
    try {
      transfer.run(Seconds(seconds));
    } catch (...) {
      close();  // the rings may hold half a message, and peers should not wait for the rest
      throw;
    }
    busy_ = false;
  }

  void close() {
    if (!region_) return;
    region_->closed = true;
    region_->bell(region_->rank).ring();
    region_.reset();
  }

 private:
  std::shared_ptr<Region> region_;
  bool busy_ = false;
};

// A Python that was built against an old glibc has no os.memfd_create.
int create_file(const char* name) {
  const auto fd = static_cast<int>(syscall(SYS_memfd_create, name, MFD_CLOEXEC));
  if (fd < 0) raise_errno();
  return fd;
}

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) {
  using zeropp::Rings;
  module.def("create_file", zeropp::create_file);
  pybind11::class_<Rings>(module, "Rings", pybind11::module_local())
      .def(pybind11::init<int, int, int, int, uint64_t>())
      .def("transfer", &Rings::transfer)
      .def("close", &Rings::close);
}
