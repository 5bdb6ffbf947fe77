import json
from pathlib import Path

import pytest

from tests import fork_server

ROOT = Path(__file__).parents[3]

# The soak script, with a Stagewise that reports saves without committing them.
FORGETFUL = """
import runpy
from stagewise.checkpoint.format import commit
commit.commit = lambda store, contents, index: None
runpy.run_path("scripts/nightly/soak.py", run_name="__main__")
"""


def soak(tmp_path, program, *arguments):
    done = fork_server.run(*program, "--json", "--folder", tmp_path, "--megabytes", "1", *arguments, cwd=ROOT)
    if not done.stdout:
        pytest.fail(done.stderr)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.nightly
def test_random_kills_lose_no_reported_step(tmp_path):
    status, rows = soak(tmp_path, ["scripts/nightly/soak.py"], "--kills", "6")
    assert status == 0
    assert [row["intact"] for row in rows if row["saver"] == "stagewise"] == [6, 6]
    assert all(row["saves"] for row in rows)
    assert [row["kills"] for row in rows if row["saver"] == "dcp"] == [6, 6]


@pytest.mark.nightly
def test_the_soak_notices_a_saver_that_loses_steps(tmp_path):
    arguments = "--kills", "4", "--savers", "stagewise", "--targets", "new"
    status, (row,) = soak(tmp_path, ["-c", FORGETFUL], *arguments)
    assert status == 1 and row["lost"] > 0


@pytest.mark.nightly
def test_random_kills_and_harmed_nodes_lose_at_most_two_snapshots():
    done = fork_server.run("scripts/nightly/soak_snapshots.py", "--kills", "8", cwd=ROOT)
    counts = json.loads(done.stdout.splitlines()[-1])
    assert done.returncode == 0 and counts["kills"] == 8 and counts["resumed from local"], done.stdout
