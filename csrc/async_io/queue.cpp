// The native half of zeropp/state/disk.py: reads and writes of one file, several in flight.
//
// Each worker thread makes one blocking call at a time, so their number is the queue's depth. That
// needs no library, and works where io_uring is barred, as it is in most containers.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/tensor.h"

namespace zeropp {
namespace {

constexpr int kFileEnded = -1;  // in place of an errno

struct Outcome {
  std::mutex mutex;
  std::condition_variable changed;
  int64_t blocks_left = 0;
  int error = 0;
};

struct Block {
  std::shared_ptr<Outcome> outcome;
  char* memory;
  int64_t offset;
  int64_t size;
  bool writes;
};

int carry_out(int fd, const Block& block) {
  for (int64_t done = 0; done < block.size;) {
    char* memory = block.memory + done;
    const int64_t left = block.size - done;
    const int64_t moved = block.writes ? pwrite(fd, memory, left, block.offset + done)
                                       : pread(fd, memory, left, block.offset + done);
    if (moved < 0 && errno != EINTR) return errno;
    if (moved == 0) return kFileEnded;
    done += std::max<int64_t>(moved, 0);
  }
  return 0;
}

// It keeps its memory alive, and does not end before the workers are done with that.
class Request {
 public:
  Request(py::object memory, std::shared_ptr<Outcome> outcome)
      : memory_(std::move(memory)), outcome_(std::move(outcome)) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() { finish(); }

  [[nodiscard]] bool is_done() const {
    const std::scoped_lock lock(outcome_->mutex);
    return outcome_->blocks_left == 0;
  }

  void wait() const {
    int error = 0;
    {
      const py::gil_scoped_release released;
      error = finish();
    }
    if (error == 0) return;
    errno = error;
    if (error == kFileEnded) {
      PyErr_SetString(PyExc_OSError, "it is shorter than what was written to it");
    } else {
      PyErr_SetFromErrno(PyExc_OSError);
    }
    throw py::error_already_set();
  }

 private:
  int finish() const {  // NOLINT(modernize-use-nodiscard)
    std::unique_lock lock(outcome_->mutex);
    outcome_->changed.wait(lock, [&] { return outcome_->blocks_left == 0; });
    return outcome_->error;
  }

  py::object memory_;
  std::shared_ptr<Outcome> outcome_;
};

class Workers {
 public:
  Workers(int fd, int depth) : fd_(fd) {
    for (int index = 0; index < depth; ++index) threads_.emplace_back([this] { serve(); });
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  ~Workers() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    close(fd_);
  }

  void add(const std::vector<Block>& blocks) {
    {
      const std::scoped_lock lock(mutex_);
      blocks_.insert(blocks_.end(), blocks.begin(), blocks.end());
    }
    changed_.notify_all();
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return closing_ || !blocks_.empty(); });
      if (blocks_.empty()) return;
      const Block block = blocks_.front();
      blocks_.pop_front();
      lock.unlock();

      const int error = carry_out(fd_, block);
      Outcome& outcome = *block.outcome;
      const std::scoped_lock done(outcome.mutex);
      if (error != 0) outcome.error = error;
      if (--outcome.blocks_left == 0) outcome.changed.notify_all();
    }
  }

  int fd_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Block> blocks_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

class Queue {
 public:
  // Takes over `fd`.
  Queue(int fd, int depth, int64_t block_bytes) : fd_(fd), block_bytes_(block_bytes) {
    require(depth > 0 && block_bytes > 0, "The queue's depth and block size must be positive.");
    workers_ = std::make_unique<Workers>(fd, depth);
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    // A forked child, such as a data loader's, has none of the threads to join.
    if (getpid() != owner_) workers_.release();  // NOLINT(bugprone-unused-return-value)
  }

  std::unique_ptr<Request> submit(const py::object& memory, int64_t offset, bool writes) {
    require(getpid() == owner_, "A forked process cannot use state that is offloaded to NVMe.");
    const Tensor bytes(memory, "The staging buffer", -1);
    char* start = static_cast<char*>(bytes.integers(DLTensor::kUnsigned, 8, 1));
    const auto outcome = std::make_shared<Outcome>();
    std::vector<Block> blocks;
    for (int64_t done = 0; done < bytes.size(); done += block_bytes_) {
      const int64_t size = std::min(block_bytes_, bytes.size() - done);
      blocks.push_back({outcome, start + done, offset + done, size, writes});
    }
    outcome->blocks_left = static_cast<int64_t>(blocks.size());
    workers_->add(blocks);
    return std::make_unique<Request>(memory, outcome);
  }

  // Gives a range's room back to the file system. Where that cannot be done, it stays reserved.
  [[nodiscard]] bool punch_hole(int64_t offset, int64_t size) const {
    return getpid() == owner_ &&
           fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) == 0;
  }

 private:
  int fd_;
  int64_t block_bytes_;
  pid_t owner_ = getpid();
  std::unique_ptr<Workers> workers_;
};

}  // namespace
}  // namespace zeropp

PYBIND11_MODULE(ZPP_MODULE, module) {
  using zeropp::Queue;
  using zeropp::Request;
  pybind11::class_<Request>(module, "Request", pybind11::module_local())
      .def("is_done", &Request::is_done)
      .def("wait", &Request::wait);
  pybind11::class_<Queue>(module, "Queue", pybind11::module_local())
      .def(pybind11::init<int, int, int64_t>())
      .def("submit", &Queue::submit)
      .def("punch_hole", &Queue::punch_hole);
}
