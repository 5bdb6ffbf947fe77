"""Exports that are imported on first use, as torch and transformers take seconds to import."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def lazy_exports(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """A package's ``__all__`` and ``__getattr__``, from the ``from module import name as name`` lines of its source.

    Type checkers need those lines, under ``TYPE_CHECKING``, so they are the package's only list of its exports.
    """
    homes: dict[str, str] = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[package]))):
        if isinstance(node, ast.ImportFrom) and node.module:
            homes |= {alias.name: node.module for alias in node.names if alias.asname == alias.name}

    def get_export(name: str) -> Any:
        if name in homes:
            return getattr(import_module(homes[name]), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return sorted(homes), get_export
