"""The engine's settings, under the method names that DeepSpeed scripts ask for them by."""

from zeropp.config import Config
from zeropp.plan.grid import Grid
from zeropp.training.accumulation import Accumulation


class SettingGetters:
    _grid: Grid
    _settings: Config
    _micro_batch: int
    _accumulation: Accumulation

    def train_batch_size(self) -> int:
        return self._micro_batch * self._accumulation.micro_batches * self._grid.batches

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation.micro_batches

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_optimization.stage

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._settings.zero_optimization.gather_16bit_weights_on_model_save

    def fp16_enabled(self) -> bool:
        return self._settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16.enabled

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._micro_batch, self._accumulation.micro_batches

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() >= 1

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() >= 3

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self._settings.wall_clock_breakdown
