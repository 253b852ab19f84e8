// NCCL's element types, and its reductions over them.
#pragma once

#include <nccl.h>

#include <string>
#include <vector>

namespace stand_in {

size_t size_of(ncclDataType_t type);
std::string name_of(ncclDataType_t type);
std::string name_of(ncclRedOp_t op);

// Combines the ranks' terms as a ring that ends at rank `last` does: one at a time, and rounding to
// the wire's type after each. So a sum of fp16 values can overflow although their mean would fit.
void reduce(const std::vector<std::string>& terms, int last, ncclDataType_t type, ncclRedOp_t op,
            void* out);

}  // namespace stand_in
