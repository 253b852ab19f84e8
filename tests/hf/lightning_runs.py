"""What the tests of Lightning share."""

import contextlib
from unittest import mock

import oracle
import torch

import zeropp.integrations

DEVICES = {"accelerator": oracle.device().type, "devices": 2}
# Five batches a rank, so an epoch ends with a step of one.
SAMPLES = torch.randint(17, (40, 6), generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def allowing_cpus():
    """The strategy's two checks for CUDA are all that is lifted."""
    zeropp.integrations.enable()
    from lightning.fabric.accelerators import Accelerator
    from lightning.fabric.strategies import deepspeed as fabric
    from lightning.pytorch.strategies import deepspeed as trainer

    with contextlib.ExitStack() as stack:
        for module in () if torch.cuda.is_available() else (fabric, trainer):
            lifted = {"CUDAAccelerator": Accelerator, "_validate_device_index_selection": len}
            stack.enter_context(mock.patch.multiple(module, **lifted))
        yield
