"""Installs the CPU twins of the CUDA kernels in any process that comes to import their owners."""

from wrapt import register_post_import_hook

register_post_import_hook("stand_in.torch_kernels:install", "torch")
register_post_import_hook("stand_in.zeropp_kernels:install", "zeropp.ops.native")
