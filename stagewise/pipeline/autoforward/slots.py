"""Where a tensor is at one call of a module. The trace, the sender and the receiver all find it by this address."""

import inspect
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.pipeline.autoforward.placeholder import tensors_in

Argument = int | str
"""A position or a keyword."""


class Entry(NamedTuple):
    """One key of a dict that is passed as an argument. Layers share state, such as keys and values, in those."""

    argument: Argument
    key: Hashable


class Variable(NamedTuple):
    """A local variable of the code that makes the call."""

    file: str
    function: str
    name: str


Slot = tuple[Argument | Entry | Variable, int]
"""What holds a tensor, and the tensor's place among those that it holds."""


def slots(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Slot, torch.Tensor]:
    holders: dict[Argument | Entry, Any] = {}
    for argument, value in arguments(args, kwargs).items():
        if is_dict(value):
            holders.update({Entry(argument, key): entry for key, entry in value.items()})
        else:
            holders[argument] = value
    return {(key, place): tensor for key, value in holders.items() for place, tensor in enumerate(tensors_in(value))}


def variable_slots() -> dict[Slot, torch.Tensor]:
    """The tensors in local variables of the model's code that is running now, between a stage and its proxy."""
    found: dict[Slot, torch.Tensor] = {}
    frame, is_in_model = inspect.currentframe(), False
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(__package__):
            is_in_model = True
            for name, value in frame.f_locals.items():
                if issubclass(type(value), torch.Tensor):
                    found.setdefault((Variable(frame.f_code.co_filename, frame.f_code.co_qualname, name), 0), value)
        elif is_in_model:
            break
        frame = frame.f_back
    return found


def arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Argument, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def dicts_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Argument, MutableMapping[Any, Any]]:
    return {argument: value for argument, value in arguments(args, kwargs).items() if is_dict(value)}


def entries_of(dicts: Mapping[Argument, Mapping[Any, Any]]) -> dict[Entry, Any]:
    return {Entry(argument, key): value for argument, held in dicts.items() for key, value in held.items()}


def is_dict(value: Any) -> bool:
    """Only the kinds whose shallow copy has entries of its own."""
    return type(value) in (dict, defaultdict, OrderedDict) or isinstance(value, UserDict)
