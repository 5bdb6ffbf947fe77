"""This rank's stages: building them from the model, and calling them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise._torch import tree_map_only
from stagewise.errors import ConfigError, LayoutError
from stagewise.names import suggest
from stagewise.pipeline.autoforward.calling_convention import Convention
from stagewise.pipeline.autoforward.replay.stage_forward import Incoming
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import stage_layers
from stagewise.pipeline.split import split_for_replay, split_model
from stagewise.pipeline.structure import Copier, like
from stagewise.training.links import Message
from stagewise.training.microbatches import Batch
from stagewise.training.ranks import Ranks

StageForward = Callable[..., Any] | Literal["own"] | None


class Stages:
    """The parts of one rank, and a copy of the whole model that has its structure and none of its memory."""

    def __init__(
        self, model: nn.Module, layout: Layout, ranks: Ranks, forward: StageForward, mixed_precision: torch.dtype | None
    ) -> None:
        self._device, self._mixed_precision = ranks.device, mixed_precision
        self._last = len(layout.stages) - 1
        self.indices = [stage.index for stage in layout.stages_on(ranks.pp_rank)]
        self.replays = forward is None and self._last > 0
        self.is_whole = forward is None and self._last == 0
        self.convention = Convention.of(model.forward)
        self._arguments = _arguments_of(forward if callable(forward) else model.forward)
        self._whole = Copier(self._without_memory).whole(model)
        if self.replays:
            self.parts = split_for_replay(model, layout, ranks.pp_rank, self.whole_model())
        else:
            self.parts = split_model(model, layout, ranks.pp_rank, forward=forward or "own")
        self.head: nn.Module | None = None
        """The layer whose logits are deferred, on the last stage's rank."""
        names = stage_layers(model)
        self.layers = []
        for part in self.parts:
            self.layers.append([module for name, module in part.named_modules() if name in names])
        for module in (self._whole, *self.parts):
            _autocast_experts(module, self._device.type)
            _guard_batch_norms(module)

    def whole_model(self) -> nn.Module:
        """A new copy. Each of its tensors is one NaN or zero on the device, in the shape of the real one."""
        return Copier(lambda tensor: like(tensor, tensor.detach())).whole(self._whole)

    def checkpoint_activations(self) -> None:
        """In place, since some models ask for a layer's class, which a wrapper would hide."""
        for layers in self.layers:
            for layer in layers:
                layer.forward = partial(_checkpointed, layer.forward)

    def check_keys(self, batch: Batch, has_loss: bool) -> None:
        """Keys that the forward does not take are for ``loss`` alone."""
        if self._arguments is None:
            return
        taken = [*self._arguments, *filter(None, [self.convention.input_name])]
        if (unknown := [key for key in batch if key not in taken]) and (not has_loss or len(unknown) == len(batch)):
            raise ConfigError(
                f"The model's forward takes {', '.join(dict.fromkeys(taken))}, and the batch has {unknown[0]!r}."
                f"{suggest(unknown[0], taken)} Only a loss= function is given keys that the forward does not take."
            )

    def keywords(self, microbatch: Batch) -> Batch:
        """What the forward is called with."""
        is_taken = (self._arguments or microbatch).__contains__
        keywords = {
            key: entry for key, entry in microbatch.items() if is_taken(key) or key == self.convention.input_name
        }
        return {"use_cache": False, **keywords} if self.convention.has_cache else keywords

    def call(self, index: int, keywords: Batch, received: Message, **options: Any) -> Any:
        """The last stage returns the model's output, and the others a ``Message``. ``options`` go to ``Incoming``."""
        part = self.parts[self.indices.index(index)]
        if self.is_whole:
            return options["function"](part)(**keywords) if options.get("function") else part(**keywords)
        tensors: Any = received.tensors
        if self.replays:
            output = part(Incoming(self._device, received.note, tensors, **options), **keywords)
            return output if index == self._last else Message(*output)
        keywords = dict(keywords)
        first = keywords.pop(self.convention.input_name or next(iter(keywords)), None)
        # What arrives is a leaf, which autograd would not let the model change in place.
        output = part(*(tensor.clone() for tensor in tensors) if index else [first], **keywords)
        if index == self._last:
            return output
        sent = output if isinstance(output, tuple | list) else (output,)
        if not all(isinstance(tensor, torch.Tensor) for tensor in sent):
            raise LayoutError(f"Stage {index} returned a {type(output).__name__}. Return a tensor or a tuple of them.")
        return Message(tensors=sent)

    def on_device(self, microbatch: Batch) -> Batch:
        """A copy for one stage, since a forward may change its arguments in place."""
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device, copy=True), microbatch)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The pipeline's or else the caller's. The cache would keep a copy of all weights, recomputed layers' too."""
        kind, dtype = self._device.type, self._mixed_precision
        if dtype is None and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        return torch.autocast(kind, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for part in self.parts for module in part.modules()]
        try:
            for part in self.parts:
                part.eval()
            yield
        finally:
            for part in self.parts:
                part.train(next(mode for module, mode in modes if module is part))
            for module, mode in modes:
                module.training = mode

    def _without_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        filling = torch.nan if tensor.is_floating_point() else 0
        return like(tensor, torch.full((), filling, dtype=tensor.dtype, device=self._device).expand(tensor.shape))


def _arguments_of(forward: Callable[..., Any]) -> Sequence[str] | None:
    """``None`` if it takes any keyword."""
    parameters = inspect.signature(forward).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else list(parameters)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # It restores the generators of the devices that it finds among its positional arguments.
    tensors = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
    return checkpoint(lambda *given: forward(*given[: len(args)], **kwargs), *args, *tensors, use_reentrant=False)


def _autocast_experts(model: nn.Module, device_type: str) -> None:
    """transformers multiplies by its experts' stacked weights with an operator that autocast does not know."""
    for module in model.modules():
        if hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed"):
            module.register_forward_pre_hook(partial(_shadow_with_casts, device_type))
            module.register_forward_hook(_remove_casts, always_call=True)


def _shadow_with_casts(device_type: str, experts: nn.Module, args: Any) -> None:
    if torch.is_autocast_enabled(device_type):
        for name, weight in experts.named_parameters(recurse=False):
            if weight.ndim == 3:
                vars(experts)[name] = weight.to(torch.get_autocast_dtype(device_type))


def _remove_casts(experts: nn.Module, args: Any, output: Any) -> None:
    for name, _ in experts.named_parameters(recurse=False, remove_duplicate=False):
        vars(experts).pop(name, None)


def _guard_batch_norms(model: nn.Module) -> None:
    """On the CPU, torch's backward misreads a permuted gradient of one row, and microbatches often have one row."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.register_forward_hook(_with_contiguous_gradient)


def _with_contiguous_gradient(norm: nn.Module, args: Any, output: torch.Tensor) -> None:
    if output.is_cpu and output.requires_grad and len(output) == 1:
        output.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
