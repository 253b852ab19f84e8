// Makes every call that is not modelled fail, where it could otherwise succeed and do nothing.
//
// `set-up` lists in imports.inc each function of CUDA, cuBLAS and NCCL that torch imports. They are
// defined here as weak symbols, so the linker prefers a definition in any other file. This file
// includes no CUDA header, since these definitions ignore the real signatures.
#include <dlfcn.h>

#include <string>
#include <string_view>

namespace stand_in {

void report_fault(const std::string& message);
bool idle_cards_accept(std::string_view function);

namespace {

int refuse(std::string_view function) {
  if (idle_cards_accept(function)) return 0;
  report_fault(std::string(function) + " is not modelled");
  if (function.starts_with("nccl")) return 5;     // ncclInvalidUsage
  if (function.starts_with("cublas")) return 15;  // CUBLAS_STATUS_NOT_SUPPORTED
  return 801;                                     // cudaErrorNotSupported
}

int refuse_driver_function() { return refuse("a function found by cudaGetDriverEntryPoint"); }

}  // namespace

// torch looks up many functions of the driver at once, and calls few of them.
extern "C" int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(refuse_driver_function);
  if (status != nullptr) *status = 0;
  return 0;
}

#define IMPORTED(function) \
  extern "C" __attribute__((weak)) int function() { return refuse(#function); }
#include "imports.inc"

}  // namespace stand_in
