import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.integration.training import jobs


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=480, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.nightly
def test_the_wheel_runs_the_default_job_with_no_file_from_the_repo(tmp_path):
    source = tmp_path / "source"
    for folder in ("stagewise", "torchtitan", "train_configs"):
        shutil.copytree(jobs.ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(jobs.ROOT / file, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.rmtree(source)

    # A new environment with its own torchtitan. It borrows the other dependencies, but not our editable install.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, ours = tmp_path / "env" / "bin" / "python", sysconfig.get_path("purelib")
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    shutil.copytree(f"{ours}/torchtitan", packages / "torchtitan")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (packages / "borrowed.pth").write_text(ours)

    clean = {k: v for k, v in jobs.environment(cold=True, XDG_CACHE_HOME=tmp_path).items() if k != "PYTHONPATH"}
    torchrun = [
        python,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node=2",
    ]
    output = run(*torchrun, "-m", "torchtitan.stagewise.train", "--training.steps", "2", cwd=tmp_path, env=clean)
    assert "layers.{3..5}, norm, output" in output and "Training completed at step 2" in output
    assert run(python, "-c", "import stagewise; print(stagewise.__file__)", cwd=tmp_path, env=clean).startswith(
        str(packages)
    )
    assert "layers.5.ffn_norm.weight" in jobs.read_checkpoint(jobs.step_folder(tmp_path, 2))
