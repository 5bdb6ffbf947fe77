"""The forward of one stage of a ``Pipeline``."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import nn

from stagewise._torch import tree_map_only, version_of
from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.checks.bytecode import scan_code
from stagewise.pipeline.autoforward.placeholder import PLAIN, Unsplittable, is_immutable, tensors_in
from stagewise.pipeline.autoforward.proxies import MISSING, Proxies
from stagewise.pipeline.autoforward.replay.dead_locals import drop_dead_locals
from stagewise.pipeline.autoforward.replay.run import Run, plain_output
from stagewise.pipeline.autoforward.replay.tape import Tape
from stagewise.pipeline.autoforward.replay.values import Form
from stagewise.pipeline.structure import MODULE_INTERNALS
from stagewise.pipeline.units import parents_of, unit_around
from stagewise.pipeline.wrappers import canonical_names


class Incoming:
    """What a stage is called with beside the batch. FSDP would cast the tensors in a tuple or a dataclass.

    Args:
        tape: That of the stage before, with ``tensors``; ``None`` for the first stage.
        closed: Objects in the batch that each stage keeps to itself, such as its key-value cache.
        function: What to call in place of the forward, given the part.
    """

    def __init__(
        self,
        device: torch.device,
        tape: Tape | None = None,
        tensors: Sequence[torch.Tensor] = (),
        closed: Sequence[Any] = (),
        function: Callable[[nn.Module], Callable[..., Any]] | None = None,
    ) -> None:
        self.device, self.tape, self.tensors, self.closed, self.function = device, tape, tensors, closed, function


class ReplayingForward:
    """Takes the place of ``part.forward``. The last stage returns the model's output, the others a tape and tensors.

    Args:
        whole: A copy of the model with no weights, which answers for the attributes of other stages' units.
    """

    def __init__(self, part: nn.Module, index: int, stage_of_unit: Mapping[str, int], whole: nn.Module) -> None:
        self.part, self.index, self.stage_of_unit = part, index, stage_of_unit
        self.is_last = index == max(stage_of_unit.values())
        self.own = [unit for unit, stage in stage_of_unit.items() if stage == index]
        self.modules_at_split = dict(whole.named_modules(remove_duplicate=False))
        self.buffer_names = {name for name, _ in whole.named_buffers(remove_duplicate=False)}
        between = [module for name, module in self.modules_at_split.items() if not unit_around(name, stage_of_unit)]
        code = scan_code(between)
        self.mentioned = (code.mentioned | code.strings) - MODULE_INTERNALS - {"forward"}
        self._dtypes = {name: weight.dtype for name, weight in whole.named_parameters(remove_duplicate=False)}
        self._whole = whole
        self._own_forward = vars(part).get("forward")

    def __call__(self, incoming: Any = None, /, *args: Any, **batch: Any) -> Any:
        if not isinstance(incoming, Incoming):
            raise LayoutError(
                f"This is stage {self.index} of a Pipeline, and cannot run alone. Call the pipeline's "
                "forward_backward, evaluate or predict on every rank."
            )
        # Dynamo cannot trace the proxies. Layers that were compiled one by one stay compiled.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        try:
            return run(incoming, batch)
        except Unsplittable as reason:
            raise LayoutError(
                f"Stage {self.index} of {type(self.part).__name__} cannot run this batch: {reason}. Move the boundary "
                "with layout=plan_stages(model, pp_degree, modules=...), or write the stages' forward yourself and "
                "pass it as forward=callable(part, stage, *inputs, **batch)."
            ) from reason

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_proxies"}

    @cached_property
    def _proxies(self) -> Proxies:
        return Proxies(self._whole, self.stage_of_unit, set(self.own), keep_constants=False)

    def _run(self, incoming: Incoming, batch: dict[str, Any]) -> Any:
        tape = incoming.tape or self._new_tape()
        run = Run(self.index, self.is_last, incoming.device, tape, incoming.tensors, lambda: leave(), incoming.closed)
        run.may_track_gradients = {id(tensor) for tensor in tensors_in(batch)}
        units = _Units(self, run)
        buffers = [(name, buffer, version_of(buffer)) for name, buffer in self._shared_buffers()]

        def leave() -> NoReturn:
            drop_dead_locals(ReplayingForward._run.__code__)
            units.record_attributes()
            raise _Leave(run.crossing())

        with run.running():
            try:
                with self._proxies.installed(self.part, units):
                    forward = self._own_forward or type(self.part).forward.__get__(self.part)
                    result = (incoming.function(self.part) if incoming.function else forward)(**batch)
                    if not self.is_last:  # This batch needs no unit of a later stage.
                        leave()
                result = plain_output(result)
            except _Leave as left:
                result = tape, left.args[0]
            run.check_complete()
        now = dict(self._shared_buffers())
        for name, buffer, version in buffers:
            if now.get(name) is not buffer or version_of(buffer) != version:
                raise Unsplittable(f"it changes the buffer {name!r}, of which every stage has a copy")
        return result

    def _new_tape(self) -> Tape:
        """After ``part.to(dtype)``, or under FSDP's mixed precision, all stages must see the weights' new dtype."""
        tape = Tape()
        for name, weight in self.part.named_parameters():
            if weight.is_floating_point():
                tape.casts[self._dtypes.get(name, weight.dtype)] = weight.dtype
                break
        return tape

    def _shared_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path in parents_of(self.stage_of_unit):
            parent = self.part.get_submodule(path)
            for name, buffer in parent._buffers.items():
                if buffer is not None and name not in parent._non_persistent_buffers_set:
                    yield f"{path}.{name}".lstrip("."), buffer


class _Leave(BaseException):
    """Ends the forward at the next stage's boundary. It is no ``Exception``, so the model cannot catch it."""


class _Units:
    """Handles the proxies of one run: hands it the calls, and answers for the units' attributes."""

    def __init__(self, stage: ReplayingForward, run: Run) -> None:
        self._stage, self._run = stage, run
        self._own = {unit: _inside(stage.part, unit) for unit in stage.own}  # Before they are proxied.

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run.call(name, self._owner(name), module, args, kwargs)

    def attribute(self, name: str, value: Any) -> Any:
        run, owner, leaf = self._run, self._owner(name), name.rpartition(".")[2]
        is_own = owner == run.stage
        if leaf == "training" and not is_own:
            return self._stage.part.training
        if leaf in MODULE_INTERNALS or (is_own and (run.is_last or run.is_over or run.is_inside_unit)):
            return value
        if isinstance(value, nn.Parameter) or name in self._stage.buffer_names:
            return self._weight(name, value, owner)
        if is_own and run.is_recording and self._record(name, value) is None:
            return value
        for position, data in reversed(run.tape.attributes.get(name, ())):
            if position <= run.position and data is None:
                raise Unsplittable(f"it looks at {name!r}, which a call on stage {owner} has changed")
            if position <= run.position and data is not None:
                return run.decode(data, repr(name), {}, {})
        if not tensors_in(value):
            return value
        names = (f"{name}[{number}]" for number in range(len(tensors_in(value))))
        return tree_map_only(torch.Tensor, lambda tensor: self._weight(next(names), tensor, owner), value)

    def assigned(self, name: str, value: Any) -> None:
        """Every stage that runs this code sets its own copy."""

    def record_attributes(self) -> None:
        """Later stages may read what this one's units have assigned, as in ``sum(block.aux for block in blocks)``."""
        for unit, held in self._own.items():
            if isinstance(held, nn.Module):
                canonical = canonical_names(held)
                for path, module in held.named_modules():
                    inner = f"{unit}.{canonical(path)}".rstrip(".")
                    own, at_split = vars(module), getattr(self._stage.modules_at_split.get(inner), "__dict__", {})
                    for leaf in self._stage.mentioned.intersection(own):
                        if own[leaf] is not at_split.get(leaf, MISSING):
                            self._record(f"{inner}.{leaf}", own[leaf])

    def _record(self, name: str, value: Any) -> bytes | None:
        """Put an attribute on the tape if it is not as at the split. Return what was recorded, if it can be sent."""
        path, _, leaf = name.rpartition(".")
        if _is_same(value, getattr(self._stage.modules_at_split.get(path), leaf, MISSING)):
            return None
        data = None
        if is_immutable(value):
            data, tensors = self._run.encode(value, repr(name))
            self._run.pin(tensors)
        self._run.tape.attributes.setdefault(name, []).append((self._run.position, data))
        return data

    def _weight(self, name: str, tensor: torch.Tensor, owner: int) -> torch.Tensor:
        run = self._run
        if owner == run.stage:
            return run.value(name, repr(name), Form.of(tensor), tensor, owner)
        dtype = run.tape.casts.get(tensor.dtype, tensor.dtype)
        form = Form(tuple(tensor.shape), dtype, run.device.type == "cpu", tensor.requires_grad)
        return run.value(name, f"{name!r} of stage {owner}", form, None, owner)

    def _owner(self, name: str) -> int:
        return self._stage.stage_of_unit[unit_around(name, self._stage.stage_of_unit)]


def _inside(part: nn.Module, unit: str) -> Any:
    path, _, leaf = unit.rpartition(".")
    return getattr(part.get_submodule(path), leaf)


def _is_same(value: Any, at_split: Any) -> bool:
    """A part has its own copy of each list, dict and set, and shares all other objects with the weightless model."""
    if value is at_split or callable(value):
        return True
    if type(value) is not type(at_split):
        return False
    if isinstance(value, dict):
        return _is_same(list(value.items()), list(at_split.items()))
    if isinstance(value, list | tuple):
        return len(value) == len(at_split) and all(map(_is_same, value, at_split))
    return isinstance(value, (*PLAIN, set)) and value == at_split
