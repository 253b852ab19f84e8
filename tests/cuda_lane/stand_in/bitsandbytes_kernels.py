"""bitsandbytes' native CUDA kernels have no twins, so the lane runs its kernels in plain torch."""

import sys
from types import ModuleType

_NATIVE = "bitsandbytes.backends.cuda.ops"


def hide_native():
    sys.modules[_NATIVE] = ModuleType(_NATIVE)


def install(bitsandbytes):
    import torch

    portable = vars(bitsandbytes.default_ops)
    for name, function in list(portable.items()):
        if name.startswith(("_dequantize_", "_optimizer_")):  # compiled, they would need Triton
            portable[name] = getattr(function, "__wrapped__", function)
    step = bitsandbytes.cpu_ops._optimizer_update_8bit_blockwise_cpu  # in torch, despite its name
    torch.library.register_kernel("bitsandbytes::optimizer_update_8bit_blockwise", "cuda", step)
