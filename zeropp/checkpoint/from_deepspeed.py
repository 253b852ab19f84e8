"""DeepSpeed's checkpoints of stages 1 to 3, as a `Checkpoint`."""

import dataclasses
import fnmatch
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from zeropp.checkpoint import archive, files
from zeropp.checkpoint.archive import Foreign
from zeropp.checkpoint.files import Location
from zeropp.checkpoint.stored import Checkpoint, Kind, Piece, Stored, checked_shape, reading
from zeropp.errors import CheckpointError
from zeropp.log import warn

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_UNSUPPORTED = {
    r"mp_rank_(?!00)\d+|^layer_\d+-model": "tensor or pipeline parallelism",
    r"expert_\d+|^expp_rank": "expert parallelism",
    r"^offloaded_tensors$": "NVMe offload",
}
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_OWN_KEYS = {  # the rest of a model file is client state
    *_COUNTERS,
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "data_sampler"),
    *("random_ltd", "ds_config", "ds_version", "universal_checkpoint_info"),
}


def is_among(names: Iterable[str]) -> bool:
    return bool(fnmatch.filter(names, "*mp_rank_*_states.pt"))


def read(folder: Location) -> Checkpoint:
    with reading(folder):
        paths = _optimizer_files(folder)
        ranks = [archive.read(path)["optimizer_state_dict"] for path in paths]
        saved_by = ranks[0]["partition_count"]
        world_size = int(max(saved_by) if isinstance(saved_by, list) else saved_by)
        if world_size != len(ranks):
            raise CheckpointError(
                f"{folder} was saved by {world_size} ranks and has optimizer files of {len(ranks)}."
            )
        stage = ranks[0].get("zero_stage", 1)
        stage = int(stage.args[0] if isinstance(stage, Foreign) else stage)
        model_paths = [folder / "mp_rank_00_model_states.pt"]
        if stage == 3:
            name = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
            model_paths = [folder / name.format(rank) for rank in range(world_size)]
        model_file = functools.cache(lambda rank: archive.read(model_paths[rank]))
        model = model_file(0)
        if any("ds_zero_partition_groups" in state for state in (model, ranks[0])):
            raise CheckpointError(f"{folder} has parameters sharded over groups of their own.")

        tensors, scalars = _trained(model["param_shapes"], ranks, stage)
        kinds: dict[str, Kind] = dict.fromkeys(scalars, "trained")
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            if stage == 3:  # below it, `module` has them whole
                parts = [model_file(r)["frozen_param_fragments"][name] for r in range(world_size)]
                tensors[f"weights/{name}"] = _take(_join(parts), 0, shape)
                kinds[name] = "frozen"
        aliases, extra_state = dict(model.get("shared_params") or {}), {}
        for name, value in model["module"].items():
            if name in kinds or name in aliases:
                continue
            is_buffer = name in model["buffer_names"] or name.endswith("_extra_state")
            if not isinstance(value, Stored):
                extra_state[name] = value
            elif is_buffer or stage < 3 or value.numel:
                tensors[f"weights/{name}"] = value
                kinds[name] = "buffer" if is_buffer else "frozen"
            else:
                warn(f"DeepSpeed did not save {name} in {folder}: no optimizer held it.")
        if not all(type(name) is str for name in [*kinds, *aliases, *extra_state]):
            raise ValueError("a tensor has no name")

        def client_state(rank: int) -> dict[str, Any]:
            state = model_file(rank).items()
            return archive.plain(
                {key: value for key, value in state if key not in _OWN_KEYS}, folder
            )

        makers: dict[str, Callable[[], dict[str, Any]]] = {
            "run": lambda: archive.plain(_run(model, ranks[0]), folder),
            "optimizer_scalars": lambda: archive.plain(scalars, folder),
            "extra_state": lambda: archive.plain(extra_state, folder),
            **{f"client/{r}": functools.partial(client_state, r) for r in range(len(model_paths))},
        }
        return Checkpoint(
            folder=folder,
            origin=f"DeepSpeed {model.get('ds_version') or '':.20s}",
            identity=f"step {model['global_steps']:d}",
            world_size=world_size,
            stage=stage,
            kinds={name: kinds[name] for name in [*model["module"], *kinds] if name in kinds},
            aliases={a: b for a, b in aliases.items() if b in kinds and a not in kinds},
            frozen_excluded=stage > 1 and model.get("frozen_param_shapes") is None,
            tensors={key: dataclasses.replace(t, name=key) for key, t in tensors.items()},
            records={key: reading(folder)(make) for key, make in makers.items()},
            files=paths + model_paths,
        )


def _optimizer_files(folder: Location) -> list[Location]:
    names = files.entries(folder)
    for pattern, feature in _UNSUPPORTED.items():
        if any(re.search(pattern, name) for name in names):
            raise CheckpointError(f"{folder} was saved with {feature}, which zeropp cannot read.")
    found = sorted((int(m[1]), m[0]) for name in names if (m := _OPTIMIZER_FILE.fullmatch(name)))
    if not found:
        raise CheckpointError(
            f"{folder} has no zero_pp_rank_*_optim_states.pt, so it is incomplete or of stage 0. "
            "At stage 0, 'module' in mp_rank_00_model_states.pt is an ordinary state dict."
        )
    for expected, (rank, _) in enumerate(found):
        if rank != expected:
            raise CheckpointError(f"{folder} must have one optimizer file of rank {expected}.")
    return [folder / name for _, name in found]


def _trained(
    shapes: list[dict[str, Any]], ranks: list[dict[str, Any]], stage: int
) -> tuple[dict[str, Stored], dict[str, dict[str, Any]]]:
    """Masters and moments by our keys, and each parameter's scalar state."""
    masters = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    if any(len(rank[masters]) != len(shapes) for rank in ranks):
        raise ValueError("the model and optimizer files have different groups")
    tensors: dict[str, Stored] = {}
    scalars: dict[str, dict[str, Any]] = {}
    for index, group in enumerate(shapes):
        states = [_inner_state(rank, index) for rank in ranks]
        flats = {"weights": [rank[masters][index] for rank in ranks]}
        shared = {}
        for key, value in states[0].items():
            if isinstance(value, Stored) and value.shape and key != "step":
                flats[f"optimizer/{key:s}"] = [state[key] for state in states]
            else:
                shared[key] = value
        if "base_optimizer_state_step" in ranks[0]:
            shared.setdefault("step", ranks[0]["base_optimizer_state_step"])
        gaps = ranks[0].get("param_alignment_paddings")
        for prefix, parts in flats.items():
            if stage == 3:
                found = _split_each(parts, group)
            else:
                found = _split_whole(parts, group, gaps[index] if gaps else [0] * len(group))
            tensors |= {f"{prefix}/{name:s}": stored for name, stored in found}
        scalars |= dict.fromkeys(group, shared)
    return tensors, scalars


def _inner(rank: dict[str, Any]) -> Any:
    return rank.get("base_optimizer_state", rank.get("optimizer_state_dict"))


def _inner_state(rank: dict[str, Any], index: int) -> dict[str, Any]:
    inner = _inner(rank)  # a list under `elastic_checkpoint`
    return inner[index] if isinstance(inner, list) else inner["state"].get(index, {})


def _split_whole(
    parts: list[Stored], group: dict[str, Any], gaps: Sequence[int]
) -> Iterator[tuple[str, Stored]]:
    """Stages 1 and 2 lay a group's parameters end to end, and cut that among the ranks."""
    flat, used = _join(parts), 0
    for (name, shape), gap in zip(group.items(), gaps, strict=True):
        yield name, _take(flat, used, shape)
        used += math.prod(shape) + checked_shape([gap])[0]
    if flat.numel - used >= 2 * len(parts):
        raise ValueError("a group holds more elements than its parameters")


def _split_each(parts: list[Stored], group: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    """Stage 3 cuts each parameter among the ranks, and lays a rank's slices end to end."""
    used = 0
    for name, shape in group.items():
        share = -(-math.prod(checked_shape(shape)) // len(parts))
        yield name, _take(_join([_take(part, used, [share]) for part in parts]), 0, shape)
        used += share
    if any(part.numel != used for part in parts):
        raise ValueError("a group holds more elements than its parameters")


def _join(parts: list[Stored]) -> Stored:
    pieces: list[Piece] = []
    total = 0
    for part in parts:
        if part.numel and part.dtype != parts[0].dtype:
            raise ValueError("ranks differ in dtype")
        pieces += [piece._replace(start=total + piece.start) for piece in part.pieces]
        total += part.numel
    return Stored(parts[0].dtype, (total,), "", pieces)


def _take(flat: Stored, start: int, shape: Sequence[int]) -> Stored:
    shape = checked_shape(shape)
    taken = Stored(flat.dtype, shape, "", list(flat.cut(start, math.prod(shape))))
    if sum(piece.length for piece in taken.pieces) != taken.numel:
        raise ValueError("a group holds fewer elements than its parameters")
    return taken


def _run(model: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    inner = _inner(first)
    optimizer = {"groups": None if isinstance(inner, list) else inner["param_groups"]}
    if first.get("dynamic_loss_scale"):
        scaler = first["loss_scaler"].state
        optimizer["scaler"] = {
            "cur_scale": scaler["cur_scale"],
            "cur_hysteresis": scaler["cur_hysteresis"],
            "clean_steps": scaler["cur_iter"] - scaler["last_overflow_iter"] - 1,
        }
    progress = {key: model[key] for key in _COUNTERS if key in model}
    return {"progress": progress, "scheduler": model.get("lr_scheduler"), "optimizer": optimizer}
