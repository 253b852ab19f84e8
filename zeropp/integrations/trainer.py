"""The arguments for Hugging Face's `Trainer`."""

from dataclasses import dataclass

import transformers

from zeropp.integrations import enable


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """transformers' `TrainingArguments`, whose `deepspeed=` config runs on zeropp."""

    def __post_init__(self) -> None:
        enable()
        super().__post_init__()
