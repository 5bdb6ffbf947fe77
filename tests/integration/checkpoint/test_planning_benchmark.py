import math

from scripts import benchmark_planning as benchmark
from tests import fork_server


def test_the_synthetic_model_has_405_billion_parameters():
    assert sum(map(math.prod, benchmark.llama_layout(benchmark.LAYERS).shapes.values())) == 405_853_388_800


def test_both_sides_plan_the_same_save_and_the_table_has_a_row_for_each_size():
    table = fork_server.run(benchmark.__file__, "--ranks", "64", "192", "--layers", "6", check=True).stdout.splitlines()
    entries = (6 * 9 + 3) * (4 + len(benchmark.SETTINGS))
    assert [row.split(" | ")[:2] for row in table[-2:]] == [
        ["| 64", f"{entries * 8:,}"],
        ["| 192", f"{entries * 24:,}"],
    ]
