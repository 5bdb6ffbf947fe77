"""What a forward may touch, read from its bytecode: that shows every branch, and needs no data."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

Global = tuple[str, str]
"""The name of a Python module, and of a variable in it."""


@dataclass(frozen=True)
class CodeUse:
    """Attributes are known by their last name alone, whichever object they belong to."""

    assigned: frozenset[str]
    mentioned: frozenset[str]
    variables: frozenset[Global]
    strings: frozenset[str]
    """Its constants, which ``getattr`` may take for names."""


def scan_code(modules: Iterable[nn.Module]) -> CodeUse:
    """That of the modules' forwards, and of the methods and functions that those name."""
    return _scan(frozenset(base for module in modules for base in type(module).__mro__) - {nn.Module, object})


@lru_cache(maxsize=256)
def _scan(classes: frozenset[type]) -> CodeUse:
    assigned: set[str] = set()
    mentioned: set[str] = set()
    variables: set[Global] = set()
    strings: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [vars(cls).get(name) for cls in classes for name in ("forward", "__call__")]
    while pending:
        function = _function_in(pending.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        for step in _instructions(function.__code__):
            if step.opname == "STORE_ATTR":
                assigned.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                mentioned.add(step.argval)
                pending += [vars(cls).get(step.argval) for cls in classes]
            elif step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") and step.argval in function.__globals__:
                variables.add((function.__globals__.get("__name__", ""), step.argval))
                pending.append(function.__globals__[step.argval])
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                strings.add(step.argval)
    return CodeUse(frozenset(assigned), frozenset(mentioned), frozenset(variables), frozenset(strings))


def _function_in(member: Any) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, FunctionType | staticmethod | classmethod):
        member = inspect.unwrap(member)  # type: ignore[arg-type]
    return member if isinstance(member, FunctionType) else None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
