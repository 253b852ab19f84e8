// GPU code cannot run here. A launch succeeds only while Python has promised to compute its result
// on the CPU, as stand_in/zeropp_kernels.py does. Any other would leave its output unwritten.
#include "runtime.h"

namespace stand_in {
namespace {

thread_local bool result_is_promised = false;

cudaError_t launch() {
  if (!result_is_promised && !cards_are_idle()) {
    report_fault("a kernel with no CPU twin was launched, which is not modelled");
    return cudaErrorNotSupported;
  }
  count("launches");
  return cudaSuccess;
}

}  // namespace

extern "C" {

void stand_in_promise_results(bool promised) { result_is_promised = promised; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launch(); }

// nvcc turns `kernel<<<...>>>()` into these four. No launch reads its configuration.

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return 0; }

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t*) { return cudaSuccess; }

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch();
}

}  // extern "C"
}  // namespace stand_in
