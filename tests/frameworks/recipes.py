"""How each framework is installed and started. A run takes 4 steps, and saves after the second."""

import json
from pathlib import Path
from typing import NamedTuple

ON_ZEROPP = ["python", "-m", "zeropp.integrations"]
RATE = 0.003


class Job(NamedTuple):
    inputs: Path  # holds `model` and `data.json`
    configs: Path  # the frameworks' own ds configs, which are not in their wheels
    stage: int
    lora: bool
    output: Path
    resume: Path | None = None  # the output of an earlier job

    def file(self, name, content):
        path = self.output.with_name(f"{self.output.name}-{name}")
        path.write_text(json.dumps(content))  # JSON is YAML too
        return path


class Framework:
    requirements: tuple[str, ...]
    environment: dict[str, str] = {}
    left_out: tuple[str, ...] = ()  # requirements whose builds need CUDA
    stand_ins: dict[str, str] = {}  # files for what it imports of those, and never calls here
    lifted: dict[str, tuple[str, str]] = {}  # by installed file: what needs a GPU, and its stand-in
    needs_cuda = needs_configs = False
    has_internals = False  # whether internals.py checks it too

    def export(self, job):
        """The command that merges an adapter, if it has one, and where the model then is."""
        return None, job.output


def trainer_settings(job):
    resume = job.resume and {"resume_from_checkpoint": str(job.resume / "checkpoint-2")}
    return {
        "output_dir": str(job.output),
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        **(resume or {}),
    }


class LlamaFactory(Framework):
    requirements = ("llamafactory==0.9.5",)
    environment = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    left_out, stand_ins = ("torchaudio", "torchvision"), {"torchaudio.py": ""}
    needs_configs = has_internals = True

    def train(self, job):
        (job.inputs / "dataset_info.json").write_text('{"sums": {"file_name": "data.json"}}')
        name = {2: "ds_z2_offload_config", 3: "ds_z3_config"}[job.stage]
        settings = trainer_settings(job) | {
            "model_name_or_path": str(job.inputs / "model"),
            "deepspeed": str(job.configs / f"llamafactory-{name}.json"),
            "finetuning_type": "lora" if job.lora else "full",
            "do_train": True,
            "dataset_dir": str(job.inputs),
            "dataset": "sums",
            "template": "qwen",
            "per_device_train_batch_size": 2,
            "report_to": "none",
            "use_cpu": True,
        }
        return [*ON_ZEROPP, "llamafactory-cli", "train", job.file("train.yaml", settings)]

    def export(self, job):
        if not job.lora:
            return super().export(job)
        settings = {
            "model_name_or_path": str(job.inputs / "model"),
            "adapter_name_or_path": str(job.output),
            "template": "qwen",
            "export_dir": str(job.output / "merged"),
        }
        command = ["llamafactory-cli", "export", job.file("export.yaml", settings)]
        return command, job.output / "merged"


class Swift(Framework):
    requirements = ("ms-swift==4.6.0", "msgspec")  # its GRPO imports the second
    environment = {"NPROC_PER_NODE": "2"}
    has_internals = True

    def train(self, job):
        settings = trainer_settings(job) | {
            "model": str(job.inputs / "model"),
            "model_type": "qwen2",
            "template": "qwen",
            "deepspeed": f"zero{job.stage}",
            "tuner_type": "lora" if job.lora else "full",
            "dataset": str(job.inputs / "data.json"),
            "per_device_train_batch_size": 2,
            "add_version": False,
            "report_to": "none",
            "use_cpu": True,
        }
        return [*ON_ZEROPP, "swift", "sft", job.file("train.yaml", settings)]

    def export(self, job):
        last, merged = job.output / "checkpoint-4", job.output / "merged"
        merge = ["swift", "export", "--adapters", last, "--merge_lora", "true"]
        return ([*merge, "--output_dir", merged], merged) if job.lora else (None, last)


class Axolotl(Framework):
    requirements = ("axolotl==0.19.0",)
    environment = {"AXOLOTL_DO_NOT_TRACK": "1"}
    lifted = {
        "transformers/training_args.py": ("not is_torch_bf16_gpu_available()", "False"),
        "axolotl/utils/config/__init__.py": ('{"": int(os.environ.get("LOCAL_RANK", 0))}', "None"),
        "axolotl/utils/environment.py": ("if world_size > 1:", "if False:"),
    }
    needs_configs = True

    def settings(self, job, **changes):
        name = {2: "zero2_torch_compile", 3: "zero3_bf16_cpuoffload_all"}[job.stage]
        lora = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
        lora |= {f"lora_{name}_kernel": False for name in ("mlp", "qkv", "o")}  # they need a GPU
        settings = trainer_settings(job) | {
            "base_model": str(job.inputs / "model"),
            "deepspeed": str(job.configs / f"axolotl-{name}.json"),
            "datasets": [{"path": str(job.inputs / "data.json"), "type": "alpaca"}],
            "dataset_prepared_path": str(job.inputs / "prepared"),
            "dataset_num_proc": 1,
            "optimizer": "adamw_torch",
            "micro_batch_size": 2,
            "bf16": job.stage == 3,
        }
        return job.file("train.yaml", settings | (lora if job.lora else {}) | changes)

    def train(self, job):
        launcher = ["--launcher", "torchrun", "--", "--nproc_per_node=2"]
        return [*ON_ZEROPP, "axolotl", "train", self.settings(job), *launcher]

    def export(self, job):
        if not job.lora:
            return super().export(job)
        return ["axolotl", "merge-lora", self.settings(job, deepspeed=None)], job.output / "merged"


class OpenRLHF(Framework):
    """Its reinforcement learning needs vLLM, so SFT alone is run, on the CUDA lane."""

    requirements = ("openrlhf==0.11.2",)
    left_out = ("torch", "deepspeed", "flash-attn", "ray", "bitsandbytes")
    stand_ins = {
        "flash_attn/bert_padding.py": "index_first_axis = pad_input = rearrange = unpad_input = 0",
        "flash_attn/utils/distributed.py": "all_gather = 0",
    }
    needs_cuda = True

    def train(self, job):
        flags = {
            "model.model_name_or_path": job.inputs / "model",
            "data.dataset": job.inputs / "data.json",
            "data.input_key": "instruction",
            "data.output_key": "output",
            "ds.zero_stage": job.stage,
            "ds.attn_implementation": "eager",
            "ds.lora.rank": 8 * job.lora,
            "train.batch_size": 8,
            "train.micro_batch_size": 2,
            "train.max_epochs": 1,
            "adam.lr": RATE,
            "ckpt.output_dir": job.output,
            "ckpt.path": (job.resume or job.output) / "checkpoints",
            "ckpt.save_steps": 3,  # it resumes from the latest only
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        words += ["--ckpt.load_enable"] if job.resume else []
        launch = ["python", "-m", "zeropp", "launch", "--num_gpus", "2"]
        return [*launch, "--module", "openrlhf.cli.train_sft", *words]

    def export(self, job):
        if not job.lora:
            return super().export(job)
        paths = {"model": job.inputs / "model", "lora": job.output, "output": job.output / "merged"}
        words = [f"--{name}_path={path}" for name, path in paths.items()]
        return ["python", "-m", "openrlhf.cli.lora_combiner", *words], paths["output"]


FRAMEWORKS = {
    "llamafactory": LlamaFactory(),
    "swift": Swift(),
    "axolotl": Axolotl(),
    "openrlhf": OpenRLHF(),
}
