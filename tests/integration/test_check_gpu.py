"""The GPU check itself, on the CPU: it runs, it notices what is wrong, and it never passes for want of a GPU."""

import contextlib
import io
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import stagewise
from scripts.check_gpu import running
from stagewise.checkpoint.state import fingerprint
from stagewise.huggingface.weight_reader import WeightReader
from tests import fork_server

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.sh"
CPU = torch.device("cpu")


def run(*flags):
    return subprocess.run([SCRIPT, *flags], env=fork_server.environment(), capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    done = run()
    assert (done.returncode, done.stdout) == (2, "") and "No GPU" in done.stderr


def test_every_check_passes_in_one_process(tmp_path):
    done = run("--device", "cpu", "--megabytes", "2", "--folder", tmp_path)
    assert done.returncode == 0 and "11 passed, 0 failed, 0 skipped" in done.stdout, done.stdout + done.stderr
    assert not list(tmp_path.iterdir())


def test_the_checks_across_ranks_pass_over_gloo(ranks, tmp_path):
    assert ranks(2).run(running.run_checks, running.ON_ALL_RANKS, CPU, tmp_path, 2) == [0, 0]


@pytest.mark.nightly
def test_the_script_starts_ranks_for_stages_and_replicas(tmp_path):
    done = run("--device", "cpu", "--ranks", "4", "--megabytes", "2", "--folder", tmp_path)
    across_ranks = done.stdout.partition("4 ranks over gloo")[2]
    assert done.returncode == 0 and "4 passed, 0 failed, 0 skipped" in across_ranks, done.stdout + done.stderr


def run_with_fault(name, folder):
    faults = {
        "pipeline": mock.patch.object(stagewise.Pipeline, "clip_grad_norm_", lambda *_: torch.ones(())),
        "ties": mock.patch.object(stagewise.TiedWeights, "sum_gradients", lambda _: None),
        "fingerprints": mock.patch.object(fingerprint, "_weighted_sums", lambda _: b""),
        "load_pretrained": mock.patch.object(WeightReader, "read", lambda _: None),
    }
    with faults[name], contextlib.redirect_stdout(io.StringIO()) as printed:
        return running.run_checks({name: running.ON_ALL_RANKS[name]}, CPU, folder, 1), printed.getvalue()


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("pipeline", "the step: norm differs"),
        ("ties", "the step: norm differs"),
        ("fingerprints", "a flipped bit leaves the fingerprint"),
        ("load_pretrained", "the loaded weights"),
    ],
)
def test_a_fault_fails_its_check_on_every_rank(ranks, tmp_path, name, finding):
    (failed, printed), other = ranks(2).run(run_with_fault, name, tmp_path)
    assert (failed, other) == (1, (1, "")) and f"FAILED  {name}: {finding}" in printed


def test_a_save_that_copies_too_late_is_noticed(tmp_path, monkeypatch, capsys):
    class Late(stagewise.Checkpointer):
        step = None

        def save(self, step):
            self.step = step

        def wait(self):
            step, self.step = self.step, None
            if step is not None:
                super().save(step)
            super().wait()

    monkeypatch.setattr(stagewise, "Checkpointer", Late)
    assert running.run_checks({"race": running.IN_ONE_PROCESS["saves while kernels run"]}, CPU, tmp_path, 1) == 1
    assert "FAILED  race: step-0, as stock DCP reads it: 12 of 48 tensors differ" in capsys.readouterr().out
