"""The plugin for `Accelerator(deepspeed_plugin=...)`."""

import os
from dataclasses import dataclass
from typing import Any

from accelerate.utils import DeepSpeedPlugin

from zeropp.integrations import enable


@dataclass
class ZeroppPlugin(DeepSpeedPlugin):
    """accelerate's `DeepSpeedPlugin`, with the same arguments, running on zeropp."""

    def __post_init__(self) -> None:
        enable()
        if isinstance(self.hf_ds_config, os.PathLike):
            self.hf_ds_config: Any = os.fspath(self.hf_ds_config)
        super().__post_init__()
