"""A tensor subclass as plain tensors and a record of plain data, and back, by torch's ``__tensor_flatten__``.

Its own operators are no way to copy it: ``clone`` or ``copy_`` may quantize again, or not exist.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise import _torch
from stagewise.checkpoint.format.subclasses.context import SubclassError, class_name, from_plain, to_plain
from stagewise.checkpoint.format.tensor_bytes import is_dense

_OWN_MEMORY = "data"
"""The one inner tensor of a subclass that only adds methods or attributes to an ordinary tensor."""


class Parts(NamedTuple):
    record: dict[str, Any]
    """``class``, ``dtype``, ``shape``, ``stride``, ``context``, and ``inner``: each attribute's record, or ``None``."""
    tensors: dict[str, torch.Tensor]
    """The inner tensors themselves, by their dotted attribute names."""


def is_subclass(tensor: Any) -> bool:
    """Whether a dense tensor has a class of its own, other than those that only say how it is sharded or sent."""
    if type(tensor) in (torch.Tensor, nn.Parameter) or not is_dense(tensor) or _torch.is_pending_collective(tensor):
        return False
    return not hasattr(tensor, "__create_write_items__") and not hasattr(tensor, "local_shards")


def is_wrapper(tensor: Any) -> bool:
    """Whether a subclass has its data in other tensors, or its own idea of what the data means."""
    return is_subclass(tensor) and _dispatches(type(tensor))


def flatten(tensor: Any) -> Parts:
    """Nothing is copied."""
    kind = type(tensor)
    if not _dispatches(kind):
        inner, context = {_OWN_MEMORY: torch.Tensor.as_subclass(tensor, torch.Tensor)}, vars(tensor)
    elif hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__"):
        try:
            names, context = tensor.__tensor_flatten__()
        except NotImplementedError as error:
            raise SubclassError(f"{kind.__name__} does not implement __tensor_flatten__") from error
        inner = {name: getattr(tensor, name) for name in names}
    else:
        raise SubclassError(f"{kind.__name__} has no __tensor_flatten__ and __tensor_unflatten__")
    records: dict[str, Any] = {}
    tensors: dict[str, torch.Tensor] = {}
    for name, value in inner.items():
        if is_subclass(value):
            records[name], nested = flatten(value)
            tensors |= {f"{name}.{path}": each for path, each in nested.items()}
        elif is_dense(value) and not (isinstance(value, DTensor) and is_subclass(value.to_local())):
            records[name], tensors[name] = None, value
        else:
            raise SubclassError(f"its {name} is no dense tensor")
    form = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "stride": tuple(tensor.stride())}
    return Parts({"class": class_name(kind), **form, "context": to_plain(context), "inner": records}, tensors)


def unflatten(record: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], prefix: str = "") -> torch.Tensor:
    """The subclass around ``tensors``, on their device. Its class must be one that the program has imported."""
    kind = find_subclass(record["class"])
    inner = {}
    for name, nested in record["inner"].items():
        inner[name] = unflatten(nested, tensors, f"{prefix}{name}.") if nested else tensors[prefix + name]
    device = next((tensor.device for tensor in inner.values()), torch.device("cpu"))
    context = from_plain(record["context"], kind, device)
    if not _dispatches(kind):
        rebuilt = inner[_OWN_MEMORY].as_subclass(kind)
        vars(rebuilt).update(context)
        return rebuilt
    try:
        return kind.__tensor_unflatten__(inner, context, torch.Size(record["shape"]), record["stride"])
    except Exception as error:
        raise SubclassError(f"its __tensor_unflatten__ raised {error!r}") from error


def copy_to(parts: Parts, device: torch.device) -> torch.Tensor:
    """The subclass with memory of its own on ``device``."""
    return unflatten(parts.record, {name: tensor.to(device, copy=True) for name, tensor in parts.tensors.items()})


def inner_names(record: Mapping[str, Any]) -> list[str]:
    """The keys of ``Parts.tensors``."""
    names = []
    for name, nested in record["inner"].items():
        names += [f"{name}.{path}" for path in inner_names(nested)] if nested else [name]
    return names


def find_subclass(name: str) -> Any:
    """A checkpoint chooses among the tensor subclasses that exist. It never causes an import."""
    pending = [torch.Tensor]
    while pending:
        kind = pending.pop()  # The newest first, should a module have been run twice.
        if class_name(kind) == name:
            return kind
        pending += kind.__subclasses__()
    raise SubclassError(f"the program has not imported {name}")


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
