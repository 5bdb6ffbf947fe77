"""The reference is made by parsing the source. These tests hold it to what an import of the package gives."""

import importlib
import inspect
import pkgutil
import re

import stagewise
from scripts import api_reference


def public_objects():
    parts = [part.name for part in pkgutil.iter_modules(stagewise.__path__, "stagewise.") if "._" not in part.name]
    for module in (stagewise, *map(importlib.import_module, parts)):
        for name in getattr(module, "__all__", ()):
            yield module.__name__, name, getattr(module, name)


def test_the_page_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run: python scripts/api_reference.py"


def test_every_public_name_has_a_docstring():
    assert api_reference.undocumented() == []


def test_every_public_name_is_listed_under_its_module_and_described_with_all_its_arguments_and_methods():
    page = api_reference.render()
    modules = dict(re.findall(r"^## `(\S+)`\n(.*?)(?=^##|\Z)", page, re.MULTILINE | re.DOTALL))
    entries = {}
    for heading, text in re.findall(r"^### `(\S+)`\n(.*?)(?=^###? |\Z)", page, re.MULTILINE | re.DOTALL):
        entries[heading.replace(".", "").lower()] = text
    for module, name, found in public_objects():
        [anchor] = re.findall(rf"\[`{name}`\]\(#([\w-]+)\)", modules[module])
        text = entries[anchor]
        if inspect.isfunction(found):
            assert all(argument in text for argument in inspect.signature(found).parameters), name
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            if inspect.isfunction(value) and not member.startswith("_"):
                assert f"{member}(" in text, f"{name}.{member}"
