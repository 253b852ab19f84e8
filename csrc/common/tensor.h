// Turns DLPack capsules into the plain data of a job. No pointer leaves here unchecked.
#pragma once

#include <pybind11/pybind11.h>

#include <limits>
#include <string>

#include "common/job.h"

namespace zeropp {

namespace py = pybind11;

// The part of DLPack's stable ABI that torch.utils.dlpack.to_dlpack fills in.
struct DLTensor {
  enum Device : int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };  // NOLINT(performance-enum-size)
  enum Kind : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4 };

  void* data;
  Device device_type;
  int32_t device_id;
  int32_t ndim;
  Kind kind;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

template <class... Values>
[[noreturn]] void fail(const char* format, const Values&... values) {
  const py::object error = py::module_::import("zeropp.errors").attr("UsageError");
  PyErr_SetObject(error.ptr(), py::str(format).format(values...).ptr());
  throw py::error_already_set();
}

template <class... Values>
void require(bool condition, const char* format, const Values&... values) {
  if (!condition) fail(format, values...);
}

inline uint32_t checked_items(int64_t items) {
  require(items <= std::numeric_limits<int32_t>::max(),
          "{} groups are too many for one call. Split the tensor.", items);
  return static_cast<uint32_t>(items);
}

inline uint32_t groups_covering(int64_t size) {
  return checked_items((size + kGroup - 1) / kGroup);
}

inline uint32_t whole_groups(int64_t size, const char* name) {
  require(size >= 0 && size % kGroup == 0, "{} is {}, which is not whole groups of {} values.",
          name, size, kGroup);
  return groups_covering(size);
}

inline int element_bytes(DType dtype) { return dtype == DType::fp32 ? 4 : 2; }

inline Span slice(const Span& span, int64_t offset, int64_t size, const char* name) {
  require(offset >= 0 && size >= 0 && offset <= span.size && size <= span.size - offset,
          "{} has {} elements, so {} elements at offset {} do not fit.", name, span.size, size,
          offset);
  return {static_cast<char*>(span.data) + offset * element_bytes(span.dtype), size, span.dtype};
}

class Tensor {
 public:
  // `device` is the index of the GPU that the op runs on, or -1 for the CPU.
  Tensor(py::handle capsule, const char* name, int device)
      : dl_(static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))),
        name_(name) {
    if (dl_ == nullptr) throw py::error_already_set();
    const bool on_cpu = dl_->device_type == DLTensor::kCpu || dl_->device_type == DLTensor::kPinned;
    const bool on_gpu = dl_->device_type == DLTensor::kCuda && dl_->device_id == device;
    require(device < 0 ? on_cpu : on_gpu, "{} is not on the device of the other tensors.", name);
    require(dl_->data != nullptr || size() == 0, "{} has no memory behind it.", name);
  }

  [[nodiscard]] int64_t size(int from_dim = 0) const {
    int64_t product = 1;
    for (int dim = from_dim; dim < dl_->ndim; ++dim) product *= dl_->shape[dim];
    return product;
  }

  [[nodiscard]] Span floats() const { return floats_from(0); }

  [[nodiscard]] Rows<Span> float_rows(int64_t length) const {
    const int count = row_count();
    require(size(1) == length, "{} has rows of {} elements, not {}.", name_, size(1), length);
    const Span first = floats_from(1);
    return {first, row_stride() * element_bytes(first.dtype), count};
  }

  [[nodiscard]] Message message(uint32_t groups, int bits, int fewest = 2) const {
    return message_from(0, groups, bits, fewest);
  }

  [[nodiscard]] Rows<Message> message_rows(uint32_t groups, int bits, int fewest = 2) const {
    const int count = row_count();
    const Message first = message_from(1, groups, bits, fewest);
    require(count < 2 || (row_stride() % kMessageAlignment == 0 && row_stride() >= size(1)),
            "The rows of {} must not overlap, and each must start on a 16-byte boundary.", name_);
    return {first, row_stride(), count};
  }

  [[nodiscard]] int32_t* ints() const {
    return static_cast<int32_t*>(integers(DLTensor::kInt, 32, sizeof(int32_t)));
  }

  [[nodiscard]] void* integers(DLTensor::Kind kind, int bits, int alignment) const {
    require(is(kind, bits), "{} must be {}int{}.", name_, kind == DLTensor::kInt ? "" : "u", bits);
    return dense_data(0, alignment);
  }

  [[nodiscard]] double* doubles() const {
    require(is(DLTensor::kFloat, 64), "{} must be float64.", name_);
    return static_cast<double*>(dense_data(0, sizeof(double)));
  }

  [[nodiscard]] int row_count() const {
    require(dl_->ndim == 2, "{} must have 2 dimensions, not {}.", name_, dl_->ndim);
    return static_cast<int>(checked_items(dl_->shape[0]));
  }

 private:
  [[nodiscard]] bool is(DLTensor::Kind kind, int bits) const {
    return dl_->kind == kind && dl_->bits == bits && dl_->lanes == 1;
  }

  [[nodiscard]] int64_t row_stride() const {
    return dl_->strides != nullptr ? dl_->strides[0] : size(1);
  }

  [[nodiscard]] void* dense_data(int from_dim, int alignment) const {
    if (size() == 0) return nullptr;
    int64_t dense_stride = 1;
    for (int dim = dl_->ndim - 1; dl_->strides != nullptr && dim >= from_dim; --dim) {
      require(dl_->shape[dim] == 1 || dl_->strides[dim] == dense_stride, "{} must be contiguous.",
              name_);
      dense_stride *= dl_->shape[dim];
    }
    char* data = static_cast<char*>(dl_->data) + dl_->byte_offset;
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0,
            "{} must start on a {}-byte boundary.", name_, alignment);
    return data;
  }

  [[nodiscard]] Span floats_from(int dim) const {
    const bool fp32 = is(DLTensor::kFloat, 32);
    const bool fp16 = is(DLTensor::kFloat, 16);
    require(fp32 || fp16 || is(DLTensor::kBfloat, 16), "{} must be float32, bfloat16 or float16.",
            name_);
    const DType dtype = fp32 ? DType::fp32 : fp16 ? DType::fp16 : DType::bf16;
    return {dense_data(dim, element_bytes(dtype)), size(dim), dtype};
  }

  [[nodiscard]] Message message_from(int dim, uint32_t groups, int bits, int fewest) const {
    require(bits == 8 || (bits >= fewest && bits <= 4), "bits is {}. Use 8, 4, 3 or 2.", bits);
    require(is(DLTensor::kUnsigned, 8), "{} must be uint8.", name_);
    const int64_t used = int64_t{groups} * (kGroup / 8 * bits + 2);
    const int64_t bytes = (used + kMessageAlignment - 1) / kMessageAlignment * kMessageAlignment;
    require(size(dim) == bytes, "{} has {} bytes a message, but {} values at {} bits take {}.",
            name_, size(dim), int64_t{groups} * kGroup, bits, bytes);
    return {static_cast<uint8_t*>(dense_data(dim, kMessageAlignment)), groups, bits};
  }

  const DLTensor* dl_;
  const char* name_;
};

}  // namespace zeropp
