#include "arithmetic.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "peers.h"
#include "runtime.h"

namespace stand_in {
namespace {

NcclError unmodelled(const std::string& what) {
  report_fault(what + " is not modelled");
  return {ncclInvalidArgument, what + " is not modelled"};
}

// Calls `function` with a value of the type, and the type's name.
template <class Function>
auto with_type(ncclDataType_t type, Function function) {
  if (type == ncclInt8) return function(int8_t{}, "int8");
  if (type == ncclUint8) return function(uint8_t{}, "uint8");
  if (type == ncclInt32) return function(int32_t{}, "int32");
  if (type == ncclInt64) return function(int64_t{}, "int64");
  if (type == ncclFloat16) return function(__half{}, "float16");
  if (type == ncclBfloat16) return function(__nv_bfloat16{}, "bfloat16");
  if (type == ncclFloat32) return function(float{}, "float32");
  if (type == ncclFloat64) return function(double{}, "float64");
  throw unmodelled("NCCL's type " + std::to_string(type));
}

template <class T>
T combine(T left, T right, ncclRedOp_t op) {
  if (op == ncclProd) return left * right;
  if (op == ncclMax || op == ncclMin) {
    // Like CUDA's fmax and fmin, which NCCL uses, these drop a NaN.
    if (left != left || right != right) return left != left ? right : left;
    return (left < right) == (op == ncclMax) ? right : left;
  }
  return left + right;
}

template <class T>
void reduce_as(const std::vector<std::string>& terms, int last, ncclRedOp_t op, T* out) {
  const int size = static_cast<int>(terms.size());
  for (size_t index = 0; index < terms[0].size() / sizeof(T); ++index) {
    // For a mean, NCCL scales floats before the sum and divides integers after it.
    const auto term = [&](int hop) -> T {
      const T value = reinterpret_cast<const T*>(terms[(last + hop) % size].data())[index];
      return op == ncclAvg && !std::is_integral_v<T> ? value * T(1.0 / size) : value;
    };
    T total = term(1);
    for (int hop = 2; hop <= size; ++hop) total = combine(total, term(hop), op);
    if constexpr (std::is_integral_v<T>) total /= op == ncclAvg ? size : 1;
    out[index] = total;
  }
}

}  // namespace

size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value, const char*) { return sizeof value; });
}

std::string name_of(ncclDataType_t type) {
  return with_type(type, [](auto, const char* name) { return name; });
}

std::string name_of(ncclRedOp_t op) {
  if (op > ncclAvg) throw unmodelled("NCCL's reduction " + std::to_string(op));
  const char* names[] = {"sum", "product", "max", "min", "mean"};
  return names[op];
}

void reduce(const std::vector<std::string>& terms, int last, ncclDataType_t type, ncclRedOp_t op,
            void* out) {
  with_type(type,
            [&]<class T>(T, const char*) { reduce_as(terms, last, op, static_cast<T*>(out)); });
}

}  // namespace stand_in
