"""Running jobs as a user does, and reading what they leave with stock tools only."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import fork_server

ROOT = Path(__file__).parents[3]
LAUNCHER = ROOT / "run_llama_train.sh"
LOSS = "loss_metrics/global_avg_loss"
NARROW = "--experimental.custom_import tests.integration.training.small_models --model.flavor narrow"

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It remarks on every resume.


def environment(gpu=False, cold=False, **variables):
    """Processes come from the fork server. Those of a `cold` job are fresh interpreters, as a user's are."""
    if cold or gpu:  # CUDA does not survive a fork.
        settings = os.environ | {"PYTHON": sys.executable} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    else:
        settings = fork_server.environment()
    for name in ("NGPU", "CONFIG_FILE", "LOG_RANK"):
        settings.pop(name, None)
    return settings | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()}


def start(folder, flags="", **variables):
    """Start a job whose working directory, and so whose `outputs`, is `folder`."""
    return _start([LAUNCHER, *shlex.split(flags)], folder, environment(**variables))


def start_torchrun(folder, arguments, **variables):
    """Start torchrun by hand. Its children stand in for the ranks, and pass on signals and kills to them."""
    settings = environment(**variables)
    return _start([settings["PYTHON"], "-m", "torch.distributed.run", *shlex.split(arguments)], folder, settings)


def _start(command, folder, settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    options = {"cwd": folder, "env": settings, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    if settings["PYTHON"] == sys.executable:
        return subprocess.Popen(command, start_new_session=True, **options)
    return fork_server.Process(command, **options)


def finish(job, status=0, timeout=300):
    """Wait for a job, check its exit status, and return the rest of its output."""
    try:
        output = job.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise AssertionError(f"the job hung:\n{job.communicate()[0]}") from None
    assert job.returncode == status, f"status {job.returncode}, not {status}:\n{output}"
    return output


def train(folder, flags="", status=0, **variables):
    return finish(start(folder, flags, **variables), status)


def read_until(job, text):
    """Read a running job's output up to the first line that has `text`."""
    lines = []
    # One byte at a time, so that no buffer hides later output from `finish`.
    while not lines or text not in lines[-1]:
        line = bytearray()
        while (byte := os.read(job.stdout.fileno(), 1)) not in (b"\n", b""):
            line += byte
        assert byte, f"the job ended without saying {text!r}:\n" + "\n".join(lines)
        lines.append(line.decode())
    return "\n".join(lines)


def step_folder(folder, step):
    return Path(folder) / "outputs" / "checkpoint" / f"step-{step}"


def read_checkpoint(path):
    """Every tensor and value of a checkpoint by its flat name, as stock DCP reads them."""
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
        for name, entry in described.items()
    }
    with warnings.catch_warnings(action="ignore"):
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=True)
        dcp.load(state, checkpoint_id=path, planner=planner, no_dist=True)
    return state


def trained_tensors(state):
    """Weights, buffers and optimizer state."""
    return {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and not k.startswith("per_rank.")}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())
    same = {
        k: torch.equal(v, actual[k]) if isinstance(v, torch.Tensor) else v == actual[k] for k, v in expected.items()
    }
    assert all(same.values()), f"not bit-identical: {[name for name in same if not same[name]][:8]}"


def largest_difference(actual, expected):
    """The largest of the tensors' relative errors, by norm."""
    actual, expected = trained_tensors(actual), trained_tensors(expected)
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())
    errors = [
        (actual[k].double() - v.double()).norm() / v.double().norm().clamp(min=1e-30) for k, v in expected.items()
    ]
    return torch.stack(errors).max().item()


def curve(folder, tag=LOSS):
    """A TensorBoard curve as (step, value) pairs, as TensorBoard would show it."""
    events = EventAccumulator(str(Path(folder) / "outputs" / "tb"), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)] if tag else events.Tags()["scalars"]


def curve_difference(actual, expected):
    assert [step for step, _ in actual] == [step for step, _ in expected], (actual, expected)
    errors = [abs(ours - theirs) / abs(theirs) for (_, ours), (_, theirs) in zip(actual, expected, strict=True)]
    return torch.tensor(errors).max().item()
