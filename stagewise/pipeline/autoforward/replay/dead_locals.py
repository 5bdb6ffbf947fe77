"""Letting go of what a forward will not read again, such as the embedding's output, so that it is not sent."""

import ctypes
import dis
import inspect
import sys
from functools import lru_cache
from types import CodeType

import torch


def drop_dead_locals(outermost: CodeType) -> None:
    """Clear those local variables in the frames that are about to be left, which lie inside a call of ``outermost``."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        if not frame.f_globals.get("__name__", "").startswith(("stagewise.", "torch.")):
            variables = frame.f_locals
            for name in _dead_at(frame.f_code, frame.f_lasti):
                if issubclass(type(variables.get(name)), torch.Tensor | tuple | list | dict):
                    variables[name] = None
            if sys.version_info < (3, 13):  # Until then f_locals is a copy, which debuggers write back with this.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        frame = frame.f_back


@lru_cache(maxsize=1024)
def _dead_at(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that no instruction reads from ``offset`` on, nor in a loop that leads back from there."""
    if not {"locals", "vars", "eval"}.isdisjoint(code.co_names):
        return frozenset()
    instructions = list(dis.get_instructions(code))
    for instruction in reversed(instructions):
        if instruction.offset >= offset and instruction.opcode in dis.hasjrel:
            offset = min(offset, instruction.argval)
    read = set(code.co_cellvars)
    for instruction in instructions:
        if instruction.offset >= offset and "LOAD_FAST" in instruction.opname:
            read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return frozenset(code.co_varnames) - read
