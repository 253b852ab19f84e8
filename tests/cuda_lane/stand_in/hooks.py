"""Installs the CPU twins of the CUDA kernels in any process that comes to import their owners."""

import os

from wrapt import register_post_import_hook

from stand_in import bitsandbytes_kernels


def _avoid_cudnn(torch):
    """cuDNN has a CUDA runtime of its own, which no preload can replace."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


register_post_import_hook(_avoid_cudnn, "torch")
if os.environ.get("CUDA_LANE_IDLE") != "1":  # idle cards take the real launches
    register_post_import_hook("stand_in.torch_kernels:install", "torch")
    register_post_import_hook("stand_in.zeropp_kernels:install", "zeropp.ops.native")
    register_post_import_hook("stand_in.serving:install", "zeropp.state.bucket_kinds")
    bitsandbytes_kernels.hide_native()
    register_post_import_hook(bitsandbytes_kernels.install, "bitsandbytes")
