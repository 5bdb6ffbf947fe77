"""The order in which a forward's source code calls the units, for a forward that cannot be run without a batch.

A model of several inputs, such as an encoder-decoder, often registers its modules in another order than it calls them.
This reads every branch, and passes over what it cannot follow. So it is a guess, and a stage refuses a wrong one.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from stagewise.pipeline.units import unit_around

_LISTS = (nn.ModuleList, nn.Sequential)


def units_in_source_order(model: nn.Module, units: Container[str]) -> list[str]:
    """The units that the source calls or computes with, each at its first mention."""
    reader = _Reader(model, units)
    reader.call(model)
    return list(reader.found)


class _Reader:
    def __init__(self, model: nn.Module, units: Container[str]) -> None:
        self.found: dict[str, None] = {}
        self._units_of: dict[int, list[str]] = defaultdict(list)
        for name, held in (
            *model.named_modules(remove_duplicate=False),
            *model.named_parameters(remove_duplicate=False),
        ):
            if unit := unit_around(name, units):
                self._units_of[id(held)].append(unit)
        self._read: set[MethodType] = set()

    def call(self, callee: Any) -> None:
        owner = callee.__self__ if isinstance(callee, MethodType) else callee
        if id(owner) in self._units_of:
            self.found.update(dict.fromkeys(self._units_of[id(owner)]))
        elif isinstance(callee, nn.Module):
            self.call(callee.forward)
        elif isinstance(callee, MethodType) and isinstance(owner, nn.Module) and callee not in self._read:
            self._read.add(callee)
            if (function := _parsed(callee.__func__)) is not None and function.args.args:
                variables = {function.args.args[0].arg: owner}
                for statement in function.body:
                    self._visit(statement, variables, 0)

    def _visit(self, node: ast.AST, variables: dict[str, Any], turn: int) -> None:
        """In the order of evaluation: a call's arguments come before it. ``turn`` counts those of the loop around."""
        if isinstance(node, ast.For):
            self._unroll(node, variables, turn)
            return
        if isinstance(held := _resolve(node, variables, turn), nn.Parameter):
            if len(self._units_of[id(held)]) == 1:  # A tied weight tells nothing of its other names.
                self.call(held)
            return
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "device", "shape"):
            return
        for child in ast.iter_child_nodes(node):
            self._visit(child, variables, turn)
        if isinstance(node, ast.Call):
            self.call(_resolve(node.func, variables, turn))
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            variables[node.targets[0].id] = _resolve(node.value, variables, turn)

    def _unroll(self, loop: ast.For, variables: dict[str, Any], turn: int) -> None:
        """Each turn takes the next entry of the lists that the loop goes over, and of those that its body indexes."""
        gone_over = _lists_in(loop.iter, variables, turn)
        lengths = [len(each) for each in _lists_in(loop, variables, turn)]
        for number in range(max(lengths, default=1)):
            for entries in gone_over:
                if number < len(entries):
                    self.call(entries[number])
            for statement in loop.body:
                self._visit(statement, variables, number)


def _lists_in(node: ast.AST, variables: dict[str, Any], turn: int) -> list[Any]:
    resolved = (_resolve(inner, variables, turn) for inner in ast.walk(node))
    return [held for held in resolved if isinstance(held, _LISTS)]


def _resolve(node: ast.AST, variables: dict[str, Any], turn: int) -> Any:
    """What an expression such as ``self.model.layers[i]`` stands for, or ``None``."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(owner := _resolve(node.value, variables, turn), nn.Module):
        with suppress(Exception):  # A property may fail in any way outside the forward.
            return getattr(owner, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(entries := _resolve(node.value, variables, turn), _LISTS):
        with suppress(ValueError):
            turn = ast.literal_eval(node.slice)
        if not isinstance(node.slice, ast.Slice) and isinstance(turn, int) and -len(entries) <= turn < len(entries):
            return entries[turn]
    return None


@lru_cache(maxsize=256)
def _parsed(function: FunctionType) -> ast.FunctionDef | None:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # Typed at a prompt, or built in.
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None
