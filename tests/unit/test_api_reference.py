"""The reference is made by parsing the source. These tests hold it to what an import of the package gives."""

import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import stagewise
from scripts import api_reference

ROOT = api_reference.ROOT
# The plug-in refuses to be imported beside the trainer's torchtitan. tests/versions runs it.
IMPORTABLE = [path for path in api_reference.public_names() if ".integrations.torchtitan." not in path]


def names_in(text):
    """The dotted paths that a page or a program imports or mentions."""
    yield from re.findall(r"(?<![\w./-])stagewise(?:\.\w+)+", text)
    for module, names in re.findall(r"from (stagewise[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        yield from (f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names))


def unlisted(text):
    """Modules need no entry, and nor do the manifest, the logger and other such names that are no Python objects."""
    listed = [pkgutil.resolve_name(path) for path in IMPORTABLE]
    for path in set(names_in(text)) - set(api_reference.public_names()):
        try:
            found, owner = pkgutil.resolve_name(path), pkgutil.resolve_name(path.rpartition(".")[0])
        except (AttributeError, ImportError, stagewise.ConfigError):
            continue
        if not inspect.ismodule(found) and found not in listed and owner not in listed:
            yield path


def test_the_page_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run: python scripts/api_reference.py"


def test_every_public_name_has_a_docstring():
    assert api_reference.undocumented() == []


def test_all_that_the_package_itself_exports_is_listed():
    assert "Pipeline" in stagewise.__all__
    assert {f"stagewise.{name}" for name in stagewise.__all__} <= set(api_reference.public_names())


def test_all_that_the_manual_and_the_examples_use_is_listed():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    assert list(unlisted(text)) == []
    assert list(unlisted("from stagewise.checkpoint import Decision, collect")) == ["stagewise.checkpoint.collect"]


def test_every_public_name_is_described_with_all_its_arguments_and_methods():
    entries = dict(re.findall(r"^### `(\S+)`\n(.*?)(?=^###? |\Z)", api_reference.render(), re.MULTILINE | re.DOTALL))
    for path in IMPORTABLE:
        found = pkgutil.resolve_name(path)
        if inspect.isfunction(found):
            assert all(argument in entries[path] for argument in inspect.signature(found).parameters), path
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            if inspect.isfunction(value) and api_reference.is_public_method(found.__name__, member):
                assert f"{member}(" in entries[path], f"{path}.{member}"


def test_importing_the_package_does_not_import_torch_and_its_modules_are_attributes():
    program = "import sys, stagewise; stagewise.Layout, stagewise.names.printable; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize("name", ["Pipelines", "__main__", "no.such"])
def test_a_name_that_is_not_exported_is_no_attribute(name):
    with pytest.raises(AttributeError, match="has no attribute"):
        stagewise.__getattr__(name)
