"""The design's rules for imports hold, and each check finds a break that is planted for it."""

from pathlib import Path

import pytest

from tests.unit.import_graph import TRAINER, ImportGraph, is_within

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def graph():
    return ImportGraph(ROOT)


def test_there_is_no_import_circle_at_any_level(graph):
    assert graph.circles() == []


def test_imports_follow_the_order_of_the_layers(graph):
    assert graph.upward_imports() == []


def test_the_trainer_and_the_plug_ins_import_only_public_names(graph):
    assert graph.deep_imports() == []


def test_the_library_needs_torchtitan_only_inside_a_command_or_in_a_plug_in(graph):
    for each in graph.imports:
        if is_within(each.module, "torchtitan") and not is_within(each.importer, TRAINER, "stagewise.integrations"):
            assert is_within(each.importer, "stagewise.cli") and not each.at_top_level, str(each)


def test_the_trainer_patches_upstream_in_one_package(graph):
    for each in graph.imports:
        if is_within(each.importer, TRAINER) and is_within(each.module, "unittest"):
            assert is_within(each.importer, f"{TRAINER}.patches"), str(each)


def test_the_repo_does_not_shadow_upstreams_package():
    assert not (ROOT / "torchtitan" / "__init__.py").exists()


SOUND = {
    "stagewise/__init__.py": "from stagewise.checkpoint.save.saver import save as save",
    "stagewise/_torch.py": "",
    "stagewise/cli/__init__.py": "def plan():\n    import torchtitan.stagewise.config",
    "stagewise/pipeline/__init__.py": "",
    "stagewise/checkpoint/__init__.py": "from .save.saver import Report, save as save",
    "stagewise/checkpoint/audit/__init__.py": "",
    "stagewise/checkpoint/save/__init__.py": "",
    "stagewise/checkpoint/save/saver.py": "from . import writer",
    "stagewise/checkpoint/save/writer.py": "",
    "torchtitan/stagewise/__init__.py": "",
    "torchtitan/stagewise/config.py": "import stagewise\nfrom stagewise.checkpoint import save",
    "torchtitan/stagewise/data/__init__.py": "",
    "torchtitan/stagewise/data/loader.py": "from torchtitan.stagewise.state import metrics",
    "torchtitan/stagewise/data/samples.py": "",
    "torchtitan/stagewise/state/__init__.py": "",
    "torchtitan/stagewise/state/job.py": "",
    "torchtitan/stagewise/state/metrics.py": "",
}
WRITER, JOB = "stagewise/checkpoint/save/writer.py", "torchtitan/stagewise/state/job.py"
BREAKS = {
    "two modules": ("circles", WRITER, "import stagewise.checkpoint.save.saver"),
    "in a function": ("circles", WRITER, "def write():\n    from .saver import save"),
    "for type checking": ("circles", WRITER, "if TYPE_CHECKING:\n    from ..save import saver"),
    "through an __init__": ("circles", WRITER, "from stagewise.checkpoint import save"),
    "packages whose modules have none": ("circles", JOB, "from torchtitan.stagewise.data import samples"),
    "between the trainer and the library": ("circles", JOB, "import stagewise.cli"),
    "up the library": ("upward_imports", "stagewise/pipeline/__init__.py", "from ..checkpoint.save import writer"),
    "up the checkpoint": ("upward_imports", "stagewise/checkpoint/audit/__init__.py", "from ..save import writer"),
    "from a part with no layer": ("upward_imports", "stagewise/_torch.py", "import stagewise.pipeline"),
    "a deep module": ("deep_imports", JOB, "from stagewise.checkpoint.save.saver import save"),
    "a subpackage by name": ("deep_imports", JOB, "from stagewise.checkpoint import audit"),
    "a name that is not exported": ("deep_imports", JOB, "from stagewise.checkpoint import Report"),
    "a private module": ("deep_imports", JOB, "from stagewise import _torch"),
    "a chain of attributes": ("deep_imports", JOB, "import stagewise\nstagewise.checkpoint.audit.check()"),
}


def graph_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return ImportGraph(folder)


@pytest.mark.parametrize(("check", "file", "text"), BREAKS.values(), ids=BREAKS)
def test_a_planted_break_is_found_and_its_importer_named(tmp_path, check, file, text):
    assert getattr(graph_of(tmp_path, SOUND), check)() == []
    [finding] = getattr(graph_of(tmp_path, {file: text}), check)()
    assert file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") + ":" in finding
