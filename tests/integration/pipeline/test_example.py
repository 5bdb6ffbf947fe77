import re
from pathlib import Path

from tests import fork_server

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "pipeline_transformers.py"


def train(folder):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = fork_server.run(*launch, "--nproc-per-node=2", EXAMPLE, folder)
    assert result.returncode == 0, result.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", result.stdout)}


def test_the_example_trains_saves_and_resumes_past_a_save_that_was_killed(tmp_path):
    losses = train(tmp_path)
    (tmp_path / "step-10").mkdir()
    (tmp_path / "step-10" / "__0_0.distcp").write_bytes(b"never committed")
    losses |= train(tmp_path)
    assert list(losses) == list(range(1, 11))
    assert list(losses.values()) == sorted(losses.values(), reverse=True)
    assert losses[10] < 0.8 * losses[1]


def test_the_manual_shows_the_example_as_it_is():
    assert EXAMPLE.read_text() in (ROOT / "docs" / "pipeline.md").read_text()
