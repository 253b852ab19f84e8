"""The settings that take effect, under DeepSpeed's names. `keys.py` has all others."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from zeropp.config.values import (
    Bits,
    Choice,
    Count,
    Dtype,
    DtypeName,
    Flag,
    Folder,
    Fraction,
    Limit,
    Period,
    Positive,
    PositiveReal,
    Real,
    Size,
    Whole,
)
from zeropp.formats import BF16, BYTE, FP16, FP32, Element

if TYPE_CHECKING:
    import torch

_ELEMENTS = {"fp32": FP32, "bf16": BF16, "fp16": FP16}


class Block(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Named(Block):
    """An optimizer or a scheduler. `type` is spelt as its class is."""

    type: str = ""
    params: dict[str, Any] = {}


class Fp16(Block):
    enabled: Flag = False
    auto_cast: Flag = False
    loss_scale: Real = 0
    initial_scale_power: Annotated[Count, Field(le=127)] = 16
    loss_scale_window: Positive = 1000
    hysteresis: Count = 2
    consecutive_hysteresis: Flag = False
    min_loss_scale: Real = 1


class Bf16(Block):
    enabled: Flag = False
    check_grad_overflow: Flag = True
    bf16_master_weights_and_grads: Flag = False
    bf16_optimizer_states: Flag = False


class Autocast(Block):
    enabled: Flag = False
    dtype: Annotated[Literal["bf16", "fp16"], DtypeName] = "bf16"


class DataTypes(Block):
    grad_accum_dtype: Dtype = "fp32"
    param_dtype: Dtype | None = None
    buffer_dtype: Dtype | None = None
    keep_in_fp32_modules: tuple[Annotated[str, Field(min_length=1)], ...] | Literal["auto"] = "auto"

    @property
    def buffers(self) -> "torch.dtype | None":
        return None if self.buffer_dtype is None else _ELEMENTS[self.buffer_dtype].dtype


class Checkpoint(Block):
    tag_validation: Annotated[Literal["ignore", "warn", "fail"], Choice] = "warn"
    use_node_local_storage: Flag = False


class Compile(Block):
    enabled: Flag = False
    backend: str = "inductor"
    kwargs: dict[str, Any] = {}


class FileMonitor(Block):
    enabled: Flag = False
    output_path: str = ""
    job_name: str = "DeepSpeedJobName"


class Wandb(Block):
    enabled: Flag = False
    group: str | None = None
    team: str | None = None
    project: str = "deepspeed"


class Offload(Block):
    device: Annotated[Literal["none", "cpu", "nvme"], Choice] = "none"
    pin_memory: Flag = True
    nvme_path: Folder | None = None
    buffer_count: Annotated[Positive, Field(le=1024)] = 4


class Aio(Block):
    block_size: Annotated[Positive, Field(le=2**30)] = 1 << 20
    queue_depth: Annotated[Positive, Field(le=1024)] = 8


class Loco(Block):
    err_beta: Fraction = 0.8
    reset_T: Positive = 1024


class LeafModule(Block):
    classes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    name_suffixes: tuple[str, ...] = ()


class Zero(Block):
    stage: Annotated[Literal[0, 1, 2, 3], Choice] = 0
    offload_optimizer: Offload = Offload()
    offload_param: Offload = Offload()
    gather_16bit_weights_on_model_save: Flag = False
    zero_quantized_weights: Flag = False
    zero_quantized_nontrainable_weights: Flag = False
    zero_hpz_partition_size: Count = 1
    mics_shard_size: Annotated[Whole, Field(ge=-1)] = -1
    zero_quantized_gradients: Flag = False
    zeropp_loco_param: Loco | None = None
    leaf_module: LeafModule = LeafModule()
    prefetch_bucket_size: Size = 50_000_000
    param_persistence_threshold: Size = 100_000
    max_live_parameters: Size = 1_000_000_000


class LocalSteps(Block):
    every: Positive = 2
    bits: Annotated[Literal[1, 2, 4, 8], Choice] = 1
    delay: Count = 1


class Zeropp(Block):
    gradient_bits: Bits = 4
    intra_node_bits: Annotated[Literal[8, 4, "exact"], Choice] = 8
    weight_delta_bits: Bits | None = None
    cross_node_every: Annotated[Literal["micro_batch", "step"], Choice] = "micro_batch"
    optimizer_steps: Annotated[Literal["auto", "slices", "whole_tensors", "sharded"], Choice] = (
        "auto"
    )
    optimizer_state_bits: Annotated[Literal[32, 8], Choice] = 32
    overlap_step: Flag | None = None
    tile_tokens: Positive | None = None
    offload_activations: Offload = Offload()
    shard_size: Annotated[Positive | Literal["node"], Choice] | None = None
    local_steps: LocalSteps | None = None
    ranks_per_node: Positive | None = None
    flat_collectives: Flag | None = None
    flat_bf16_sums: Flag = False
    init_on_device: Flag = False
    save_loco_errors: Flag = True
    keep_checkpoints: Positive | None = None
    timeout_seconds: Annotated[PositiveReal, Field(le=10**8)] = 600


class ExpertParallel(Block):
    enabled: Flag = False
    autoep_size: Positive = 1


class TensorParallel(Block):
    autotp_size: Count = 0


class Config(Block):
    """A whole config. `load_config` works out whichever batch sizes were left out."""

    train_batch_size: Positive = 1
    train_micro_batch_size_per_gpu: Positive = 1
    gradient_accumulation_steps: Positive = 1
    sequence_parallel_size: Positive = 1
    expert_parallel: ExpertParallel = ExpertParallel()
    tensor_parallel: TensorParallel = TensorParallel()
    managed_gradient_accumulation: Flag = True
    dataloader_drop_last: Flag = False
    optimizer: Named | None = None
    scheduler: Named | None = None
    gradient_clipping: Limit = 1.0
    zero_force_ds_cpu_optimizer: Flag = True
    zero_allow_untested_optimizer: Flag = False
    fp16: Fp16 = Fp16()
    bf16: Bf16 = Bf16()
    torch_autocast: Autocast = Autocast()
    data_types: DataTypes = DataTypes()
    communication_data_type: Dtype | None = None
    prescale_gradients: Flag = False
    gradient_predivide_factor: PositiveReal = 1.0
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], Choice] = "mean"
    zero_optimization: Zero = Zero()
    aio: Aio = Aio()
    zeropp: Zeropp = Zeropp()
    checkpoint: Checkpoint = Checkpoint()
    compile: Compile = Compile()
    steps_per_print: Period = None
    wall_clock_breakdown: Flag = False
    dump_state: Flag = False
    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: Wandb = Wandb()

    @property
    def element(self) -> Element | None:
        """What the model is cast to. None leaves it as it is."""
        return FP16 if self.fp16.enabled else BF16 if self.bf16.enabled else None

    @property
    def dtype(self) -> "torch.dtype | None":
        return self.element.dtype if self.element else None

    @property
    def wire_element(self) -> Element | None:
        name = self.communication_data_type
        return None if name is None else _ELEMENTS[name]

    @property
    def accumulation_element(self) -> Element:
        if "grad_accum_dtype" not in self.data_types.model_fields_set:
            return self.master_element
        return _ELEMENTS[self.data_types.grad_accum_dtype]

    def shard_size(self, ranks_per_node: int) -> int | None:
        """The size of the groups that each hold all the state. None is one group of all ranks."""
        size = self.zeropp.shard_size or max(self.zero_optimization.mics_shard_size, 0)
        if size == "node" or (self.zeropp.local_steps and not size):
            return ranks_per_node
        return int(size) or None

    @property
    def expert_size(self) -> int:
        """How many ranks share each layer's experts between them."""
        return self.expert_parallel.autoep_size if self.expert_parallel.enabled else 1

    @property
    def tensor_size(self) -> int:
        """How many ranks share a batch, and each split layer between them."""
        return max(self.tensor_parallel.autotp_size, 1)

    @property
    def releases_parameters(self) -> bool:
        """Whether parameters are empty between uses: see Note [Split buckets]."""
        return self.zero_optimization.stage == 3 or self.expert_size > 1 or self.tensor_size > 1

    @property
    def master_element(self) -> Element:
        return BF16 if self.bf16.enabled and self.bf16.bf16_master_weights_and_grads else FP32

    @property
    def state_element(self) -> Element:
        if self.zeropp.optimizer_state_bits == 8:
            return BYTE
        return BF16 if self.bf16.enabled and self.bf16.bf16_optimizer_states else FP32

    @property
    def autocast_dtype(self) -> "torch.dtype | None":
        return _ELEMENTS[self.torch_autocast.dtype].dtype if self.torch_autocast.enabled else None

    @property
    def computes_in_fp16(self) -> bool:
        autocast = self.torch_autocast
        return self.fp16.enabled or (autocast.enabled and autocast.dtype == "fp16")
