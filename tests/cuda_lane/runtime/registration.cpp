// torch's new NCCL back end registers its allocator's memory with each communicator. That lets
// real NCCL skip a copy, and changes no result.
#include <nccl.h>

extern "C" {

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

}  // extern "C"
