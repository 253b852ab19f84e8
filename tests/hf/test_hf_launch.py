"""`zeropp launch` and `enable()`, each in processes of their own."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from zeropp.cli import launch
from zeropp.errors import UsageError

pytestmark = pytest.mark.slow

LAUNCH = [sys.executable, "-m", "zeropp", "launch"]
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def script(folder, text):
    (folder / "script.py").write_text(text)
    return str(folder / "script.py")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_a_script_that_imports_deepspeed_runs_unchanged(tmp_path):
    text = (EXAMPLES / "own_loop.py").read_text()
    assert "import zeropp as deepspeed" in text
    text = text.replace("import zeropp as deepspeed", "import deepspeed")
    done = output_of(*LAUNCH, "--num_gpus", "2", script(tmp_path, text), cwd=tmp_path)
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
    assert done.stderr.count("`deepspeed` is zeropp") == 1


REPORT = """
import json, os, sys
names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "CUDA_VISIBLE_DEVICES", "SITE_RAN"]
os.write(1, json.dumps([*map(os.environ.get, names), *sys.argv[1:]]).encode() + b"\\n")
"""


def test_two_nodes_get_their_ranks_devices_and_arguments(tmp_path):
    script(tmp_path, REPORT)
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.environ['SITE_RAN'] = str(os.getppid())"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = ["--num_nodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    flags = [
        ["--node_rank=0", "--include=localhost:1,3", "script.py", "--num_gpus", "$$HOME"],
        ["--node_rank=1", "--exclude=localhost:5", "--no_local_rank", "--module", "script"],
    ]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,6", "PYTHONPATH": paths}
    nodes = [
        subprocess.Popen([*LAUNCH, *cluster, *own], cwd=tmp_path, env=env, stdout=subprocess.PIPE)
        for own in flags
    ]
    lines = [line for node in nodes for line in node.communicate()[0].splitlines()]
    first, second = (str(node.pid) for node in nodes)
    assert sorted(map(json.loads, lines)) == [
        ["0", "0", "4", "2", "1,3", first, "--local_rank=0", "--num_gpus", "$$HOME"],
        ["1", "1", "4", "2", "1,3", first, "--local_rank=1", "--num_gpus", "$$HOME"],
        ["2", "0", "4", "2", "4,6", second],
        ["3", "1", "4", "2", "4,6", second],
    ]
    assert [node.returncode for node in nodes] == [0, 0]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


WAIT = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
os.write(1, b"%d\\n" % os.getpid())
for _ in range(1200):  # a signal that comes just before a sleep is handled only after it
    time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("target", "sent", "status", "message"),
    [
        ("launcher", signal.SIGINT, 130, "stopped all ranks on SIGINT"),
        ("launcher", signal.SIGKILL, -9, ""),
        ("rank", signal.SIGKILL, 137, "got SIGKILL"),
        ("rank", signal.SIGUSR1, 7, "exited with status 7"),
    ],
)
def test_a_job_ends_whole(tmp_path, target, sent, status, message):
    command = [*LAUNCH, "--num_gpus=2", script(tmp_path, WAIT)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        os.kill(job.pid if target == "launcher" else ranks[0], sent)
        stderr = job.communicate()[1]
    assert job.returncode == status
    assert message in stderr and "elastic" not in stderr
    while any(map(is_running, ranks)):  # a survivor makes the test time out
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--launcher=slurm", __file__], "start the script with srun or mpirun itself"),
        (["--num_nodes=2", __file__], "need --master_addr"),
        (["--node_rank=1", __file__], "not one of --num_nodes 1"),
        (["--master_port=99999", __file__], "99999 is not a port"),
        (["--max_restarts=-1", __file__], "--max_restarts is -1"),
        (["--grace_seconds=nan", __file__], "--grace_seconds is nan"),
        (["--no_python", "trian.sh"], "'trian.sh' is no executable"),
        (["--num_gpus=0", __file__], "--num_gpus is 0"),
        (["--include=a:0@b:1", __file__], "GPUs of this node"),
        (["trian.py"], "no script 'trian.py'"),
    ],
)
def test_wrong_flags_start_nothing(flags, message):
    parser = argparse.ArgumentParser()
    launch.add_arguments(parser)
    with pytest.raises(UsageError, match=message):
        launch.run(parser.parse_args(flags))


OPT_IN = """
import importlib.metadata, importlib.util, subprocess, sys, types
import pytest
import zeropp, zeropp.integrations
assert importlib.util.find_spec("deepspeed") is None and "accelerate" not in sys.modules

sys.modules["deepspeed"] = types.ModuleType("deepspeed")
with pytest.raises(zeropp.errors.UsageError, match="already imported"):
    zeropp.integrations.enable()
del sys.modules["deepspeed"]

zeropp.integrations.enable()
zeropp.integrations.enable()
import deepspeed
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.utils import ZeRORuntimeException
assert (FusedAdam, deepspeed.zero.Init) == (zeropp.ops.adam.FusedAdam, zeropp.zero.Init)
from deepspeed.accelerator import get_accelerator
assert get_accelerator().current_device_name() in ("cpu", "cuda:0")
assert deepspeed.__version__ == importlib.metadata.version("deepspeed")
for line in ["deepspeed.init_inference", "from deepspeed import nebula", "import deepspeed.pipe.x"]:
    with pytest.raises((AttributeError, ImportError), match="zeropp .* does not provide deepspeed"):
        exec(line)
child = "import importlib.metadata as m; assert 'zeropp' in m.metadata('deepspeed')['Summary']"
subprocess.run([sys.executable, "-c", child], check=True)
"""


def test_opting_in_is_explicit_and_reaches_children(tmp_path):
    assert output_of(sys.executable, script(tmp_path, OPT_IN)).stderr.count("is zeropp") == 1


UNDER_ACCELERATE = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
model = torch.nn.Linear(2, 2)
loader = torch.utils.data.DataLoader(range(4))
model, *_ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
accelerator.print(type(model).__module__, model.zero_optimization_stage())
accelerator.print(accelerator.num_processes)
"""


def test_a_launcher_that_calls_deepspeeds_gets_ours(tmp_path):
    """As `accelerate launch` does on several nodes."""
    show = script(tmp_path, "import deepspeed; print(deepspeed.DeepSpeedEngine.__module__)")
    done = output_of(sys.executable, "-m", "zeropp.integrations", "deepspeed", "--num_gpus=1", show)
    assert done.stdout.startswith("zeropp")


def test_accelerate_launch_runs_a_script_that_never_names_zeropp(tmp_path):
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--use_deepspeed"]
    flags = ["--zero_stage=3", "--num_processes=2", "--main_process_port=0"]
    command = [*accelerate, *flags, script(tmp_path, UNDER_ACCELERATE)]
    done = output_of(sys.executable, "-m", "zeropp.integrations", *command)
    assert done.stdout.split()[-3:] == ["zeropp.integrations.names.engines", "3", "2"]
