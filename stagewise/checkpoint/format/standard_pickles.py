"""The standard library's and torch's data types, pickled so that torch's restricted reader can rebuild them.

The pickles name the real classes, so stock DCP reads them too. All that is allowed here only holds data: nothing
imports a module, reaches an attribute by name, or opens a file that the pickle chooses.
"""

import argparse
import array
import collections
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import pickle
import random
import sys
import time
import types
import uuid
import zoneinfo
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from stagewise.checkpoint.format import numpy_pickles

_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.WindowsPath, pathlib.PureWindowsPath)
_DATA_TYPES: tuple[type, ...] = (
    *(bool, int, float, str, list, tuple, dict),  # As the factory of a defaultdict.
    *(bytes, frozenset, range, slice, array.array, io.BytesIO),
    *(collections.ChainMap, collections.defaultdict, collections.deque, argparse.Namespace, types.SimpleNamespace),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone, zoneinfo.ZoneInfo),
    *(time.struct_time, decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
    *(TorchVersion, torch.Generator, *torch.return_types.all_return_types),
)
_BY_NAME = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in _DATA_TYPES}
_BY_NAME |= {f"{module}.{kind.__name__}": kind for kind in _PATHS for module in ("pathlib", "pathlib._local")}


class Pickler(pickle.Pickler):
    """Rebuilds with one call of the class what would otherwise take steps that the restricted reader refuses."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is collections.defaultdict:
            return kind, (value.default_factory, dict(value))
        if kind is collections.deque:
            return kind, (list(value), value.maxlen)
        if kind is zoneinfo.ZoneInfo and value.key:
            return kind, (value.key,)
        if isinstance(value, enum.Enum):
            return kind, (value.value,)
        if isinstance(value, np.dtype):
            return numpy_pickles.reduce_dtype(value)
        return NotImplemented


def allowed_globals(names: list[str]) -> list[Any]:
    """Those of a pickle's ``names`` that are safe to call, in the form that ``safe_globals`` takes."""
    allowed = []
    for name in names:
        if constructor := _BY_NAME.get(name) or _constructor_of(imported_class(name)):
            allowed.append((constructor, name))
    return allowed


def imported_class(name: str) -> type | None:
    """The class at the top of a module that the program has already imported. The lookup runs no code."""
    module, _, attribute = name.rpartition(".")
    found = vars(sys.modules[module]).get(attribute) if sys.modules.get(module) else None
    return found if isinstance(found, type) else None


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and isinstance(getattr(kind, "_fields", None), tuple)


def _constructor_of(kind: Any) -> Any:
    """The program's own enums and named tuples are rebuilt without their constructors, which may do anything."""
    if kind is None:
        return None
    if issubclass(kind, enum.Enum):
        return lambda value: enum_member(kind, value)
    if not is_named_tuple(kind):
        return None

    class Fields:
        def __new__(cls, *fields: Any) -> Any:
            if len(fields) != len(kind._fields):
                raise pickle.UnpicklingError(f"GLOBAL {kind.__module__}.{kind.__name__} has other fields now")
            return tuple.__new__(kind, fields)

    return Fields


def enum_member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    for member in kind.__members__.values():
        if member.value == value:
            return member
    if issubclass(kind, enum.Flag) and type(value) is int:
        return kind(value)
    raise pickle.UnpicklingError(f"GLOBAL {kind.__module__}.{kind.__name__} has no such member now")
