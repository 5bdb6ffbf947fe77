"""The rules of the design that import-linter cannot see, as the extension lives inside upstream's namespace."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTENSION = sorted((ROOT / "torchtitan" / "stagewise").rglob("*.py"))
LIBRARY = sorted((ROOT / "stagewise").rglob("*.py"))


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_that_import(files, prefix, top_level_only=False):
    trees = {file: ast.parse(file.read_text()) for file in files}
    found = {file: imports(tree.body if top_level_only else ast.walk(tree)) for file, tree in trees.items()}
    return [str(file.relative_to(ROOT)) for file, names in found.items() if any(n.startswith(prefix) for n in names)]


def test_the_extension_does_not_import_the_command():
    assert files_that_import(EXTENSION, "stagewise.errors")
    assert files_that_import(EXTENSION, "stagewise.cli") == []


def test_only_the_command_imports_torchtitan_and_only_inside_functions():
    assert files_that_import(LIBRARY, "torchtitan", top_level_only=True) == []
    assert {Path(file).parent.name for file in files_that_import(LIBRARY, "torchtitan")} == {"cli"}


@pytest.mark.parametrize("patcher", ["unittest.mock", "sys.modules"])
def test_upstream_is_patched_in_one_package(patcher):
    spellings = {"unittest.mock": ("import mock", "unittest.mock"), "sys.modules": ("sys.modules.items",)}[patcher]
    assert {file.parent.name for file in EXTENSION if any(text in file.read_text() for text in spellings)} == {
        "patches"
    }


def test_the_repo_does_not_shadow_upstreams_package():
    assert not (ROOT / "torchtitan" / "__init__.py").exists()
