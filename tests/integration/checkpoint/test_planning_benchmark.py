import math
from pathlib import Path

import pytest

from benchmarks.planning_benchmark.job import LAYERS, llama_layout
from tests import fork_server

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "planning.py"


def test_the_synthetic_model_has_405_billion_parameters():
    assert sum(map(math.prod, llama_layout(LAYERS, 8).shapes.values())) == 405_853_388_800


@pytest.mark.nightly
def test_both_sides_write_the_same_shards_and_the_manifest_does_not_grow_with_them():
    options = "--ranks", "128", "256", "--stock-up-to", "128", "--no-pp", "128", "--layers", "6"
    table = fork_server.run(BENCHMARK, *options, check=True).stdout.splitlines()
    ours, stock, larger, no_pp = (row.split(" | ") for row in table[-4:])
    assert (ours[1], stock[1], no_pp[0]) == ("Stagewise", "Stock DCP", "| 128, PP=1")
    assert ours[2] == stock[2] != larger[2] and ours[7] == larger[7]
