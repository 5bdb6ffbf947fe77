"""Loading into a module's tensor subclass, such as a quantized weight, through its inner tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.context import SubclassError, class_name, map_container
from stagewise.checkpoint.format.subclasses.entries import StoredSubclass
from stagewise.checkpoint.format.subclasses.parts import copy_to, flatten, unflatten
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.checkpoint.state.shards import box_of
from stagewise.checkpoint.state.subclasses import local_tensor


class SubclassRestore:
    """One live subclass and what it takes. The ``match`` methods raise ``SubclassError`` and change nothing."""

    def __init__(self, stored: StoredCheckpoint, name: str, tensor: torch.Tensor) -> None:
        self._stored = stored
        self._name = name
        self._tensor = tensor
        self._local = local_tensor(tensor)
        self._parts = flatten(self._local)
        self._record = self._parts.record
        self._has_other_numbers = False
        self._values: dict[str, torch.Tensor] = {}
        """The inner tensors that had to be computed."""
        self.in_place: list[tuple[str, torch.Tensor]] = []
        """The inner tensors that are read as they are, each with its name in the checkpoint."""

    def match_subclass(self, saved: StoredSubclass) -> None:
        ours = class_name(type(self._local)), self._tensor.dtype, tuple(self._tensor.shape)
        theirs = saved.class_name, saved.dtype, saved.shape
        if ours != theirs:
            raise SubclassError(f"{_spelled(*ours)} here, {_spelled(*theirs)} in the checkpoint")
        box = box_of(self._name, self._tensor)
        if found := saved.entries_at(box):
            record, keys = found
            self._require_same_form(record, {name: self._stored.contents.entries[key] for name, key in keys.items()})
            self.in_place = [(key, self._parts.tensors[name]) for name, key in keys.items()]
        else:
            self._take(saved.read(box))

    def match_plain(self) -> None:
        """The subclass converts the values itself, as in ``load_state_dict``. A copy shows first whether it can."""
        plain = view_of_box(self._stored.read(self._name), *box_of(self._name, self._tensor))
        try:
            converted = copy_to(self._parts, self._local.device)
            with torch.no_grad():
                converted.copy_(plain.to(self._local.device))
        except Exception as error:  # Each subclass has its own way to say that it cannot.
            raise SubclassError(
                f"a {type(self._local).__name__} here, a plain tensor in the checkpoint. Load first, then quantize"
            ) from error
        self._take(converted)

    def apply(self) -> None:
        for name, value in self._values.items():
            self._parts.tensors[name].copy_(value)
        if self._has_other_numbers:  # Such as a scale that is a float.
            vars(self._local).update(vars(unflatten(self._record, self._parts.tensors)))
        torch.autograd.graph.increment_version(self._tensor)

    def _take(self, value: torch.Tensor) -> None:
        record, tensors = flatten(value)
        self._require_same_form(record, tensors)
        self._values = {name: tensor.cpu() for name, tensor in tensors.items()}

    def _require_same_form(self, record: dict[str, Any], saved: Mapping[str, Any]) -> None:
        """Numbers in the context are taken for state and restored. Anything else in it is a setting, and must agree."""
        live = self._parts.tensors
        for name in sorted(live.keys() | saved.keys()):
            ours, theirs = (_form(side.get(name)) for side in (live, saved))
            if ours != theirs:
                raise SubclassError(f"its {name} is {ours} here, {theirs} in the checkpoint")
        ours, theirs = (repr(_without_numbers(_contexts(side))) for side in (self._parts.record, record))
        if ours != theirs:
            raise SubclassError(f"its settings are {ours} here, {theirs} in the checkpoint")
        self._has_other_numbers = fingerprint(_contexts(record)) != fingerprint(_contexts(self._parts.record))
        if self._has_other_numbers:
            unflatten(record, live)  # So that ``apply`` cannot fail.
        self._record = record


def _spelled(kind: str, dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"a {kind.rpartition('.')[2]} of {dtype} {list(shape)}"


def _form(tensor: Any) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _contexts(record: Mapping[str, Any]) -> list[Any]:
    nested = [(inner["class"], _contexts(inner)) for inner in record["inner"].values() if inner]
    return [record["context"], *nested]


def _without_numbers(value: Any) -> Any:
    if isinstance(value, int | float | torch.Tensor | torch.Size):
        return 0
    return map_container(_without_numbers, value)
