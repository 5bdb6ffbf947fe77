"""The GPU check itself, on the CPU: it runs, it notices a wrong save, and it never passes for want of a GPU."""

import subprocess
from pathlib import Path

import torch

import stagewise
from scripts import check_gpu
from tests import fork_server

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.sh"


def run(*flags):
    return subprocess.run([SCRIPT, *flags], env=fork_server.environment(), capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    done = run()
    assert (done.returncode, done.stdout) == (2, "") and "No GPU" in done.stderr


def test_every_check_passes_on_the_cpu(tmp_path):
    done = run("--device", "cpu", "--megabytes", "2", "--folder", tmp_path)
    assert done.returncode == 0 and "7 passed, 0 failed" in done.stdout, done.stdout + done.stderr
    assert not list(tmp_path.iterdir())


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
    monkeypatch.setattr(check_gpu, "CHECKS", {"race": check_gpu.check_saves_while_kernels_run})
    assert check_gpu.run_checks(torch.device("cpu"), tmp_path, 1) == 1
    assert "FAILED  race: step-0, as stock DCP reads it: 12 of 48 tensors differ" in capsys.readouterr().out
