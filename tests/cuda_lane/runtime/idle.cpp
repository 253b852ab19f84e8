// What torch's real launch paths ask of CUDA and cuBLAS, which only idle cards can grant.
#include <cstdlib>
#include <string_view>

#include "runtime.h"

namespace stand_in {

bool cards_are_idle() {
  static const bool idle = [] {
    const char* setting = getenv("CUDA_LANE_IDLE");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  return idle;
}

// For unmodelled.cpp. These may succeed and write nothing, since their only results are on the card
// or are handles that torch gives straight back.
bool idle_cards_accept(std::string_view function) {
  if (!cards_are_idle()) return false;
  const bool computes = function == "cublasLtMatmul" || function.find("gem") != function.npos ||
                        function.starts_with("cublasGemm");
  if (computes) count("launches");
  return function.starts_with("cublas") || function == "cudaFuncSetAttribute";
}

namespace {

bool is_refused(const char* function) {
  if (!cards_are_idle()) report_fault(std::string(function) + " is not modelled");
  return !cards_are_idle();
}

}  // namespace

extern "C" {

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  if (is_refused(__func__)) return cudaErrorNotSupported;
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  if (is_refused(__func__)) return cudaErrorNotSupported;
  *blocks = 1;
  return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms_found) {
  if (is_refused(__func__)) return 15;  // CUBLAS_STATUS_NOT_SUPPORTED
  *algorithms_found = 1;
  return 0;
}

}  // extern "C"
}  // namespace stand_in
