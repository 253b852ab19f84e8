"""Trainer and accelerate at stage 3, on ranks whose batches and scripts differ, against DDP."""

import importlib

import accelerate
import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import PROBE, arguments, config_for, logged, samples, start_afresh
from transformers import AutoModelForCausalLM, Trainer

import zeropp.integrations

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
MEDIA = {"image": (30, 1, "pixel_values"), "video": (31, 2, "pixel_values_videos")}
# Neighbours go to different ranks. The first step is all text, so each other path is new once.
KINDS = [[], [], [], [], [], ["image"], ["video"], ["image"], ["image", "video"], [], ["video"], []]


def vision_language_model():
    start_afresh()
    torch.manual_seed(0)
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | HEADS | {"rope_parameters": ROPE},
        vision_config={
            "depth": 2,
            "embed_dim": 16,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=30,
        video_token_id=31,
        vision_start_token_id=28,
        vision_end_token_id=29,
    )
    return transformers.Qwen2VLForConditionalGeneration(config)


def with_media(batch):
    (number,) = batch
    tokens, types, media = [3], [0], {}
    for kind in KINDS[number]:
        token, token_type, key = MEDIA[kind]
        tokens, types = [*tokens, 28, token, 29], [*types, 0, token_type, 0]
        pixels = torch.randn(4, 24, generator=torch.Generator().manual_seed(number))
        media |= {key: pixels, f"{kind}_grid_thw": torch.tensor([[1, 2, 2]])}
    ids = torch.tensor([[*tokens, 4, 5 + number]])
    types = torch.tensor([[*types, 0, 0]])
    return {"input_ids": ids, "labels": ids, "mm_token_type_ids": types, **media}


def train_on_media(output, config, recompute):
    model = vision_language_model()
    args = arguments(
        output,
        config,
        per_device_train_batch_size=1,
        adam_epsilon=1e-3,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        ddp_find_unused_parameters=True,
        gradient_checkpointing=recompute,
    )
    trainer = Trainer(model, args, with_media, list(range(len(KINDS))))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return logged(trainer), {name: each.cpu().clone() for name, each in model.state_dict().items()}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.sample("False")
def test_text_images_and_videos_on_different_ranks_train_as_under_ddp(pair, tmp_path, recompute):
    expected = pair.run(train_on_media, tmp_path, None, recompute)[0]
    for result in pair.run(train_on_media, tmp_path, config_for(3), recompute):
        torch.testing.assert_close(result, expected, rtol=2e-5, atol=2e-5)


def look_alone(model, optimizer, folder):
    """What a script does on one rank between backward and step."""
    torch.save(model.state_dict(), folder / "model.pt")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    model.save_pretrained(folder / "pretrained")
    moments = torch.load(folder / "optimizer.pt")["state"]
    probe = PROBE.to(model.device)
    return {
        "weights": torch.load(folder / "model.pt", map_location="cpu"),
        "file": (folder / "pretrained" / "model.safetensors").stat().st_size,
        "moments": sorted(each["exp_avg"].norm().item() for each in moments.values()),
        "norms": [param.grad.norm().item() for param in model.parameters()],
        "tokens": model.generate(probe, min_new_tokens=5, max_new_tokens=5, pad_token_id=0),
    }


class LooksAlone(transformers.TrainerCallback):
    def __init__(self, folder, barrier):
        self.folder, self.barrier, self.seen = folder, barrier, []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        if state.is_world_process_zero:
            self.seen.append(look_alone(model, optimizer, self.folder))
        if self.barrier:
            dist.barrier()


def under_trainer(pretrained, folder, config, barrier):
    args = arguments(
        folder, config, max_steps=2, max_grad_norm=0, adam_epsilon=1e-3, warmup_steps=0
    )
    model, callback = AutoModelForCausalLM.from_pretrained(pretrained), LooksAlone(folder, barrier)
    trainer = Trainer(model, args, train_dataset=samples(16), callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return callback.seen, generate_to_different_lengths(model)


def generate_to_different_lengths(model):
    length = 2 + 3 * dist.get_rank()
    probe = PROBE.to(model.device)
    return model.generate(probe, min_new_tokens=length, max_new_tokens=length, pad_token_id=0)


def under_accelerate(pretrained, folder, config, barrier):
    start_afresh()
    zeropp.integrations.enable()
    config = config and config | {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    plugin = config and accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=True)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    (prepared, optimizer), seen = accelerator.prepare(model, optimizer), []
    for sample in samples(4)[dist.get_rank() :: 2]:
        batch = {key: value[None].to(accelerator.device) for key, value in sample.items()}
        accelerator.backward(prepared(**batch).loss)
        if accelerator.is_main_process:
            seen.append(look_alone(model, optimizer, folder))
        if barrier:
            accelerator.wait_for_everyone()
        optimizer.step()
        optimizer.zero_grad()
    return seen, generate_to_different_lengths(model)


@pytest.mark.every_case
@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize("script", [under_trainer, under_accelerate])
def test_rank_0_saves_logs_and_generates_alone(pair, pretrained, tmp_path, script, barrier):
    expected = pair.run(script, pretrained, tmp_path, None, barrier)
    results = pair.run(script, pretrained, tmp_path, config_for(3), barrier)
    assert len(expected[0][0]) == 2
    torch.testing.assert_close(results, expected, rtol=2e-5, atol=2e-5)


def drop_layers(output, config):
    start_afresh()
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (4,)}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    positions = {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}
    shape = transformers.Wav2Vec2Config(
        **convolutions, **sizes, **positions, num_hidden_layers=4, layerdrop=0.5, mask_time_prob=0
    )
    model = transformers.Wav2Vec2ForSequenceClassification(shape)
    args = arguments(output, config, max_steps=3, ddp_find_unused_parameters=True)
    sounds = [{"input_values": each, "labels": i % 2} for i, each in enumerate(torch.randn(24, 16))]
    calls = []
    for number, layer in enumerate(model.wav2vec2.encoder.layers):
        layer.register_forward_hook(lambda *_, number=number: calls.append(number))
    model.register_forward_pre_hook(lambda *_: reseed(len(calls)))
    trainer = Trainer(model, args, train_dataset=sounds)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return calls, logged(trainer)["loss"]


def reseed(number):
    torch.manual_seed(2 * number + dist.get_rank())


def test_layer_drop_skips_layers_as_under_ddp(pair, tmp_path):
    expected = pair.run(drop_layers, tmp_path, None)
    assert expected[0][0] != expected[1][0]
    torch.testing.assert_close(
        pair.run(drop_layers, tmp_path, config_for(3)), expected, rtol=0, atol=1e-4
    )


def generate_up_to_the_last_position(sharded):
    """Rank 0's prompt nearly fills the model's positions, so it finishes long before rank 1."""
    start_afresh()
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    shape = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(shape).eval()
    if sharded:
        zeropp.integrations.enable()
        importlib.import_module("deepspeed").initialize(model=model, config=oracle.config(3))
    prompt = torch.arange(1, 2 if dist.get_rank() else 7, device=model.device)[None]
    settings = {"min_length": 8, "max_length": 8, "pad_token_id": 0, "synced_gpus": sharded}
    output = model.generate(prompt, return_dict_in_generate=True, **settings)
    return output.sequences.tolist(), output.past_key_values.get_seq_length()


def test_a_rank_that_has_finished_generating_serves_the_others_without_running(pair):
    expected = pair.run(generate_up_to_the_last_position, False)
    assert pair.run(generate_up_to_the_last_position, True) == expected
