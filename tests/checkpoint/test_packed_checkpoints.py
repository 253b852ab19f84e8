"""Quantized and other packed weights go through checkpoints and exports bit for bit."""

from functools import partial
from unittest import mock

import make_packed_fixtures as released
import oracle
import packed_models as models
import pytest
import torch
from oracle import config
from packed_models import Model, base_bits
from ranks import Log
from safetensors.torch import load_file

import zeropp
from zeropp.cli.main import main
from zeropp.errors import CheckpointError

pytest.importorskip("bitsandbytes")


def save(make, stage, folder):
    engine = oracle.start(make, config(stage, zero={"gather_16bit_weights_on_model_save": True}))
    oracle.advance(engine, range(1))
    engine.save_checkpoint(folder)
    engine.save_16bit_model(folder, "weights.safetensors")
    return base_bits(engine.module), oracle.advance(engine, range(1, 2))


def resume(make, stage, folder, accumulation=1):
    """Into a model with other codes and scales."""
    model = oracle.build(make, 7)
    settings = config(stage, accumulation)
    engine = zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)[0]
    engine.load_checkpoint(folder)
    return base_bits(model), oracle.advance(engine, range(1, 2))


@pytest.mark.parametrize("bases", ["MIXED", "TORCHAO"])
@pytest.mark.parametrize(("saved", "loaded"), [(3, 3), (3, 2), (2, 3)])
@pytest.mark.slow
@pytest.mark.sample
def test_they_resume_on_other_ranks_and_stages(ranks, tmp_path, bases, saved, loaded):
    if bases == "TORCHAO":
        pytest.importorskip("torchao")
    make = partial(Model, getattr(models, bases))
    bits, norms = ranks.run(2, save, make, saved, tmp_path)[0]
    assert ranks.run(2, resume, make, loaded, tmp_path) == [(bits, pytest.approx(norms))] * 2
    assert [found for found, _ in ranks.run(3, resume, make, loaded, tmp_path)] == [bits] * 3


@pytest.mark.slow
def test_exports_hold_what_the_plain_state_dict_does(ranks, tmp_path):
    ranks.run(2, save, Model, 3, tmp_path)
    main(["consolidate", str(tmp_path), str(tmp_path / "out"), "--dtype", "fp16"])
    plain = oracle.build(Model, 0).state_dict()
    frozen = [name for name in plain if ".base." in name and not name.endswith("bias")]
    assert len(frozen) > 20
    for path in (tmp_path / "weights.safetensors", tmp_path / "out/model.safetensors"):
        found = load_file(path)
        assert {name: models.bits(found[name]) for name in frozen} == {
            name: models.bits(plain[name]) for name in frozen
        }


def repacking(double):
    """As on a CPU with AVX-512 bf16. Repacking is plain torch, and only its kernel needs that."""
    layer = models.four_bit(double=double)
    layer.support_avx512bf16_for_cpu = True
    return layer


def evaluate_and_resume(stage, before_initialize, folder):
    make = partial(Model, [partial(repacking, double) for double in (False, True)])
    model, fresh = oracle.build(make, 0), oracle.build(make, 0)
    batch = oracle.draw(model, 9, 0)
    for block in model.blocks if before_initialize else ():
        with mock.patch("bitsandbytes.matmul_4bit"), torch.no_grad():
            block.base.eval()(torch.ones(1, models.WIDTH))
        assert block.base.weight.quant_state.packing_format_for_cpu
    with Log() as log:
        engine = oracle.start(model.train, config(stage))
    says_so = engine.device.type == "cpu" and engine.global_rank == 0
    assert ("repacks 4-bit weights" in log.text) == says_so
    with torch.no_grad():  # an earlier repacking has rounded the scales to bf16
        expected = pytest.approx(
            fresh.to(engine.device)(batch).item(), rel=1e-3 * before_initialize
        )
        assert engine(batch).item() == expected
    oracle.advance(engine, range(1))
    bits = base_bits(model)
    with torch.no_grad():
        assert engine.eval()(batch) == engine.train()(batch)
    engine.save_checkpoint(folder)
    assert resume(make, stage, folder) == (bits, oracle.advance(engine, range(1, 2)))


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("before_initialize", [False, True])
@pytest.mark.slow
def test_they_resume_after_an_evaluation(ranks, tmp_path, stage, before_initialize):
    ranks.run(2, evaluate_and_resume, stage, before_initialize, tmp_path)


def load_other_storage(folder):
    save(partial(Model, [partial(models.four_bit, storage=torch.bfloat16)]), 3, folder)
    with pytest.raises(CheckpointError, match=r"packed into torch\.float16 here, and was saved as"):
        resume(partial(Model, [partial(models.four_bit, storage=torch.float16)]), 3, folder)


@pytest.mark.slow
def test_another_storage_dtype_is_refused(ranks, tmp_path):
    ranks.run(2, load_other_storage, tmp_path)


def resume_released():
    model, settings = oracle.build(partial(Model, released.BASES), 7), config(3, zero=oracle.LOCO)
    engine = zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=settings)[0]
    with Log() as log:
        engine.load_checkpoint(released.FOLDER)
    return base_bits(model), oracle.advance(engine, range(1, 2)), log.text


def test_a_released_checkpoint_opens_whole(ranks):
    bits, norms = torch.load(released.FOLDER / "expected.pt")
    found, found_norms, said = ranks.run(2, resume_released)[0]
    assert "LoCo" not in said
    assert found == bits
    assert found_norms == pytest.approx(norms, rel=1e-3)
