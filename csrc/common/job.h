// What the bindings hand to the kernels.
//
// A job is plain data that describes `items` independent pieces of work, most often one for each
// group of 128 values. It travels by value, so on CUDA it needs no copy to the device.
//
// Note [Plain data]: this header and every jobs.h are compiled for several instruction sets, and
// the linker keeps any one copy of an inline function. So they hold no functions, and kernels live
// in a namespace of their target and call no inline function from outside it.
#pragma once

#include <cstdint>

namespace zeropp {

constexpr int kGroup = 128;
constexpr int kMessageAlignment = 16;

enum class Target : uint8_t { portable, avx2, avx512, cuda };
enum class DType : uint8_t { fp32, bf16, fp16 };

// Floats in memory. Reading past `size` gives zeros, and writing there does nothing.
struct Span {
  void* data;
  int64_t size;
  DType dtype;
};

// The codes of every group, then the scale of every group, then zeros up to a multiple of 16 bytes.
struct Message {
  uint8_t* data;
  uint32_t groups;
  int bits;
};

// `count` spans or messages, each `stride` bytes after the last.
template <class Row>
struct Rows {
  Row first;
  int64_t stride;
  int count;
};

// Several tensors in one job. Entry i has the items from ends[i - 1] up to ends[i].
template <class Entry>
struct Table {
  static constexpr int kCapacity = 4000 / (sizeof(Entry) + 4);  // a CUDA kernel takes 4 KB
  int count;
  uint32_t ends[kCapacity];
  Entry entries[kCapacity];
};

// The items that a kernel is given at once: several on a CPU, one on a GPU.
struct Batch {
  uint32_t first;
  uint32_t count;
};

struct Place {
  int threads;       // CPU
  int device;        // CUDA
  uintptr_t stream;  // CUDA
};

// Runs a job, or queues it on the stream. Returns nullptr, or what went wrong.
template <Target target, class Job>
const char* run(const Job& job, const Place& place);

}  // namespace zeropp
