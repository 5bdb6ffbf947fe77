"""The calls of earlier stages' modules, which return placeholders.

The forward's loop passes every earlier layer, so a pass must cost next to nothing. Equal layers return the same
placeholder for outputs of the same shape. From the third on they are then called with the very objects that the one
before was, and the answer is one lookup by identity.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from stagewise._torch import tree_map_only
from stagewise.pipeline.autoforward.meta_copy import MetaCopy, Prediction, assumed_output
from stagewise.pipeline.autoforward.placeholder import Observer, Placeholder, is_immutable, on_meta
from stagewise.pipeline.autoforward.trace.forward_plan import ForwardPlan


class NeedsOwnPlaceholders(BaseException):
    """This call treats one layer's output unlike the others', as the trace did not. It starts over without sharing."""


def find_repeats(plan: ForwardPlan, index: int, meta_copy: MetaCopy) -> dict[str, int]:
    """Number the modules that stage ``index`` skips and that may share placeholders. Equal ones get one number."""
    if index == 0:
        return {}
    entry = plan.boundaries[index - 1]
    builds = {}
    for name in plan.sent_inputs.keys() - {entry.module, *entry.producers, *plan.writes}:
        if plan.stage_of(name) < index:
            builds[name] = name in plan.assumed, meta_copy.build_of(name)
    numbers = {build: number for number, (build, count) in enumerate(Counter(builds.values()).items()) if count > 1}
    return {name: numbers[build] for name, build in builds.items() if build in numbers}


class SkippedCalls:
    """Those of one microbatch."""

    def __init__(self, plan: ForwardPlan, meta_copy: MetaCopy) -> None:
        self.answers: dict[Hashable, tuple[Any, ...]] = {}
        """By the identity of a call's arguments: its output, and the arguments, so that no other takes their ``id``."""
        self._plan, self._meta_copy = plan, meta_copy
        self._shared: dict[Hashable, Placeholder] = {}

    def skip(
        self,
        observer: Observer,
        name: str,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        identity: Hashable | None,
    ) -> Any:
        """The output of a call. With an ``identity`` it may be shared, and is then kept in ``answers``."""
        origin = f"the output of {name!r}"
        prediction = self._predict(name, module, args, kwargs)
        prediction.write(args, kwargs, lambda meta: Placeholder.of(observer, origin, on_meta(meta)))
        if identity is None or not prediction.is_repeatable or prediction.writes or not is_immutable(prediction.output):
            return self._wrap(prediction.output, lambda meta: Placeholder.of(observer, origin, on_meta(meta)))

        def shared(meta: torch.Tensor | None) -> Placeholder:
            if (form := _form(meta)) not in self._shared:
                self._shared[form] = Placeholder.of(observer, f"{origin} or of a layer like it", on_meta(meta))
            return self._shared[form]

        output = self._wrap(prediction.output, shared)
        self.answers[identity] = output, args, kwargs
        return output

    def check_unshared(self, value: Placeholder) -> None:
        """Data that is received for one layer's output must not pass for that of the others."""
        if any(value is shared for shared in self._shared.values()):
            raise NeedsOwnPlaceholders

    def check_shapes(self) -> None:
        """An operation such as ``unsqueeze_`` changes the placeholder of all layers."""
        if any(_form(shared.meta) != form for form, shared in self._shared.items()):
            raise NeedsOwnPlaceholders

    def forget(self) -> None:
        """Placeholders point at their run, and a cycle would keep its activations until Python's collector comes."""
        self.answers.clear()
        self._shared.clear()

    def _predict(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Prediction:
        if self._plan.example is None:
            return Prediction(None)
        if name in self._plan.assumed:
            return Prediction(assumed_output(args, kwargs))
        return self._meta_copy.predict(name, module, args, kwargs)

    def _wrap(self, output: Any, placeholder: Any) -> Any:
        return placeholder(None) if self._plan.example is None else tree_map_only(torch.Tensor, placeholder, output)


def _form(meta: torch.Tensor | None) -> Hashable:
    return None if meta is None else (meta.shape, meta.dtype)
