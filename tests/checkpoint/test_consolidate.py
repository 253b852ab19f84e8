"""Consolidating and inspecting, from the committed fixtures and with no process group."""

import importlib.util
import json
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from saved_runs import assert_same, plain_run, start

from zeropp.checkpoint import consolidation, loading, saving, stored
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli.main import main
from zeropp.errors import CheckpointError
from zeropp.utils import zero_to_fp32

FIXTURES = Path(__file__).parent / "fixtures"
STAGE_3 = FIXTURES / "zeropp/stage3"
read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint


@pytest.mark.parametrize("stage", range(4))
def test_fixtures_of_format_1_hold_what_pytorch_trains(stage):
    folder, expected = FIXTURES / f"zeropp/stage{stage}", plain_run(3)[1].state_dict()
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(tiny.Tiny(seed=1), folder)
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-6, rtol=0)
    assert open_checkpoint(folder).records["client/1"]() == {"epoch": 7, "span": (1, 2)}


def test_data_files_are_ordinary_safetensors():
    pieces = load_file(next(STAGE_3.glob("*/rank0-*")))
    assert torch.equal(pieces["weights/gain@0"], read(STAGE_3)["gain"])


def test_lazy_values_and_leaving_out_frozen_ones():
    whole, lazy = read(STAGE_3), read(STAGE_3, "global_step3", True, lazy_mode=True)
    del whole["blocks.1.0.weight"], whole["blocks.1.0.bias"]
    assert_same({name: value.contiguous() for name, value in lazy.items()}, whole)


@pytest.mark.parametrize("dtype", consolidation.FLOATS)
@pytest.mark.parametrize(("form", "load"), [("safetensors", load_file), ("bin", torch.load)])
@pytest.mark.parametrize("source", [STAGE_3, FIXTURES / "deepspeed/stage2"])
def test_shards_and_their_index(tmp_path, source, form, load, dtype):
    command = ["consolidate", str(source), str(tmp_path), "--format", form, "--dtype", dtype]
    (tmp_path / "config.json").touch()
    assert main(command) == 0 and main([*command, "--max-shard-size", "300B"]) == 0
    index_file = next(tmp_path.glob(f"*.{form}.index.json"))
    places = json.loads(index_file.read_text())["weight_map"]
    assert len({*places.values()}) > 2
    assert {p.name for p in tmp_path.iterdir()} == {
        *places.values(),
        index_file.name,
        "config.json",
    }
    narrowed = {
        name: value
        if name in ("shift", "order", "serial")
        else value.to(consolidation.FLOATS[dtype])
        for name, value in read(source).items()
    }
    assert_same({name: load(tmp_path / file)[name] for name, file in places.items()}, narrowed)


def test_bin_files_are_sound_archives_that_keep_ties(tmp_path):
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(STAGE_3, tmp_path)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin") as archive:
        assert archive.testzip() is None
    state = torch.load(tmp_path / "pytorch_model.bin", mmap=True, weights_only=True)
    assert state["head.weight"] is state["embed.weight"]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state.values())


def test_moments_are_never_read_and_damage_leaves_the_output_alone(tmp_path, capsys):
    run, out = shutil.copytree(STAGE_3, tmp_path / "run"), tmp_path / "out"

    def erase(prefix):
        for tensor in open_checkpoint(run).section(prefix).values():
            for piece in tensor.pieces:
                with piece.extent.path.open("r+b") as file:
                    file.seek(piece.offset)
                    file.write(bytes(piece.extent.size))

    command = ["consolidate", str(run), str(out), "--max-shard-size", "300B"]
    erase("optimizer/")
    assert main(command) == 0
    before = {path: path.read_bytes() for path in out.iterdir()}
    erase("weights/blocks.1.2.bias")
    assert main([*command, "--dtype", "bf16"]) == 1
    assert "weights/blocks.1.2.bias fails its checksum" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def into_a_full_disk(out, form):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="cannot be written"):
            consolidation.consolidate(open_checkpoint(STAGE_3), out, safetensors=form != "bin")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("form", ["safetensors", "bin"])
@pytest.mark.slow
def test_a_failed_write_leaves_no_output(ranks, tmp_path, form):
    ranks.run(1, into_a_full_disk, tmp_path, form)
    assert not list(tmp_path.iterdir())


def test_inspect(capsys):
    assert main(["inspect", str(STAGE_3), "--tensors"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for fact in ("stage 3, world size 2", "global_steps 3", "Frozen 18 elements", "Verified"):
        assert fact in printed
    assert "blocks.0.0.weight trained float32 [28, 5]" in printed


@pytest.mark.slow
def test_deepspeeds_command_line(tmp_path):
    flags = ["--safe_serialization", "--max_shard_size", "1GB", "-t", "global_step3", "-d"]
    command = [sys.executable, "-m", "zeropp.utils.zero_to_fp32", STAGE_3, tmp_path, *flags]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "Consolidating: 100%" in done.stderr and "Warning" not in done.stderr
    assert_same(load_file(tmp_path / "model.safetensors"), read(STAGE_3))


def in_small_chunks(folder):
    with pytest.MonkeyPatch.context() as patch:
        for module in (stored, saving, loading):
            patch.setattr(module, "CHUNK", 13)
        engine = start(tiny.config(0, bf16={"enabled": True}))
        tiny.train(engine, range(2))
        engine.save_checkpoint(folder / "first")
        assert len(open_checkpoint(folder / "first").weight("blocks.0.0.weight").pieces) == 11
        other = start(tiny.config(3, bf16={"enabled": True}), seed=1)
        other.load_checkpoint(folder / "first")
        other.save_checkpoint(folder / "second")
        assert tiny.train(other, [2]) == tiny.train(engine, [2])
        return read(folder / "first")


def test_tensors_larger_than_a_chunk(ranks, tmp_path):
    assert_same(ranks.run(2, in_small_chunks, tmp_path)[0], read(tmp_path / "second"))


def save_gpt(folder):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, n_positions=9)
    model = transformers.GPT2LMHeadModel(config)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    start(tiny.config(3), model=model).save_checkpoint(folder)
    for form in ("safetensors", "bin"):
        config.save_pretrained(folder / form)
        main(
            [
                "consolidate",
                str(folder),
                str(folder / form),
                f"--format={form}",
                "--max-shard-size=2KB",
            ]
        )
        copy, report = type(model).from_pretrained(folder / form, output_loading_info=True)
        assert not any(report.values()), report
        assert_same(copy.state_dict(), expected)
        assert copy.lm_head.weight is copy.transformer.wte.weight


@pytest.mark.slow
def test_from_pretrained_reads_the_shards(ranks, tmp_path):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    ranks.run(1, save_gpt, tmp_path)
