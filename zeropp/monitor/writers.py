"""Where rank 0 logs each step's metrics: TensorBoard, Weights & Biases and CSV files."""

import csv
import os
import re
from pathlib import Path
from typing import Protocol

from zeropp import log, urls
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.config import Config
from zeropp.config.schema import FileMonitor, Wandb
from zeropp.errors import ConfigError

_NOT_IN_FILE_NAMES, _BEFORE_A_FORMULA = r"[/\0]", r"^(?=[=+\-@\t\r])"  # scripts name metrics too


class Writer(Protocol):
    def write(self, metrics: dict[str, float], samples: int) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, settings: FileMonitor) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.path.join(settings.output_path, settings.job_name))

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, samples)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, settings: Wandb) -> None:
        import wandb

        self._ours = wandb.run is None  # a run that the script started is the script's to finish
        self._run = wandb.run or wandb.init(
            project=settings.project, group=settings.group, entity=settings.team
        )
        # An axis of our own: wandb drops whatever a script logs below the highest `step` so far.
        self._run.define_metric("Train/Samples/*", step_metric="Train/samples")

    def write(self, metrics: dict[str, float], samples: int) -> None:
        self._run.log(metrics | {"Train/samples": samples})

    def close(self) -> None:
        if self._ours:
            self._run.finish()


class _Csv:
    """A file for each metric, as DeepSpeed writes them. A resumed run appends."""

    def __init__(self, settings: FileMonitor) -> None:
        if urls.is_url(settings.output_path):
            raise ValueError("its output_path is a URL, and it can append only to local files")
        self._folder = Path(settings.output_path, settings.job_name)
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self, metrics: dict[str, float], samples: int) -> None:
        try:
            for name, value in metrics.items():
                with open(
                    self._folder / f"{re.sub(_NOT_IN_FILE_NAMES, '_', name)}.csv", "a"
                ) as file:
                    title = re.sub(_BEFORE_A_FORMULA, "'", name.rpartition("/")[2])
                    header = [] if file.tell() else [("step", title)]
                    csv.writer(file, lineterminator="\n").writerows([*header, (samples, value)])
        except OSError as error:  # no reason to lose the run
            log.warn_once(f"csv_monitor is missing rows: {error.strerror} in {self._folder}.")

    def close(self) -> None: ...


def open_writers(config: Config, mesh: Mesh) -> list[Writer]:
    """Those that rank 0's config enables, on rank 0. If one cannot start, every rank raises."""
    kinds = {"csv_monitor": _Csv, "tensorboard": _TensorBoard, "wandb": _Wandb}
    writers: list[Writer] = []
    problems = []
    for key, kind in kinds.items():
        try:
            if mesh.rank == 0 and getattr(config, key).enabled:
                writers.append(kind(getattr(config, key)))
        except ImportError as error:
            problems.append(f"{key}.enabled is true, but: {error}. Run `pip install {key}`.")
        except Exception as error:
            cause = urls.describe(error, getattr(getattr(config, key), "output_path", ""))
            problems.append(f"{key} cannot start: {cause}. Correct its block, or disable it.")
    if problems := mesh.all_gather_object(Action.START_MONITORS(), problems)[0]:
        for writer in writers:
            writer.close()
        raise ConfigError("\n".join(problems))
    return writers
