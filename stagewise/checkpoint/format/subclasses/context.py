"""What a tensor subclass keeps beside its inner tensors, as data that can be read without the subclass's package.

An object becomes a dict with the key ``"__object__"``, which names its class. Only data classes of the subclass's own
package, or of torch, are rebuilt, and their constructors are not called.
"""

import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from stagewise.checkpoint.format.standard_pickles import enum_member, imported_class, is_named_tuple

_TAG = "__object__"
_DEVICE = "torch.device"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.layout, torch.Size, torch.Tensor)


class SubclassError(Exception):
    """Why a tensor subclass cannot be taken apart or rebuilt. The caller knows its key."""


def class_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def to_plain(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple, dict):
        return map_container(to_plain, value)
    if kind is torch.device:  # Replicas are on different devices, and a load may be on yet another.
        return {_TAG: _DEVICE}
    if isinstance(value, type | types.FunctionType):
        return {_TAG: class_name(value)}
    if isinstance(value, enum.Enum):
        fields = value.value
    elif is_named_tuple(kind):
        fields = tuple(value)
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    else:
        raise SubclassError(f"it holds a {class_name(kind)}, which is neither plain data nor a data class")
    return {_TAG: class_name(kind), "fields": to_plain(fields)}


def from_plain(value: Any, owner: type, device: torch.device) -> Any:
    """The inverse of ``to_plain``, for an instance of ``owner`` on ``device``."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) is not dict or _TAG not in value:
        return map_container(lambda inner: from_plain(inner, owner, device), value)
    name = value[_TAG]
    if name == _DEVICE:
        return device
    if "fields" not in value:
        return _allowed_by_user(name)
    kind, fields = imported_class(name), from_plain(value["fields"], owner, device)
    if kind is None or _package_of(kind) not in (_package_of(owner), "torch") or hasattr(kind, "__del__"):
        kind = _allowed_by_user(name)
    if issubclass(kind, enum.Enum):
        return enum_member(kind, fields)
    if is_named_tuple(kind):
        return tuple.__new__(kind, fields)
    if not dataclasses.is_dataclass(kind) or fields.keys() != {field.name for field in dataclasses.fields(kind)}:
        raise SubclassError(f"{name} is not the data class that it was at the save")
    instance = object.__new__(kind)
    for field, inner in fields.items():
        object.__setattr__(instance, field, inner)
    return instance


def map_container(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to the members of a list, tuple or dict. Anything else is returned as it is."""
    if type(value) is dict:
        return {key: function(inner) for key, inner in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _allowed_by_user(name: str) -> Any:
    for allowed in torch.serialization.get_safe_globals():
        if not isinstance(allowed, tuple) and class_name(allowed) == name:
            return allowed
    raise SubclassError(f"it holds {name}, which is rebuilt only if torch.serialization.add_safe_globals() allows it")
