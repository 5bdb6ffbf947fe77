"""Running the unsplit model's forward on one rank, which borrows each weight from its stage when it is needed."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from stagewise._torch import tree_map_only
from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.replay.values import FORM
from stagewise.pipeline.wrappers import canonical_names
from stagewise.training.links import Message
from stagewise.training.runner import Runner

_KEPT_WEIGHTS = 4  # A loop over experts comes back to the same few.


class Lender:
    """Lends the stages' tensors to one replica's last stage. All ranks follow its requests: some are collective."""

    def __init__(self, runner: Runner, replica: int) -> None:
        ranks = runner.ranks
        self._layout, self._ranks, self._links = runner.layout, ranks, runner.links
        self._borrowing_rank = runner.last_stage.rank
        self._borrower = int(ranks.grid[replica, 0, self._borrowing_rank])
        self.is_borrower = ranks.world.rank == self._borrower
        self._is_in_its_pipeline = (ranks.dp_rank, ranks.tp_rank) == (replica, 0)
        self._tensors = {name: tensor for part in runner.stages.parts for name, tensor in _named_tensors(part)}

    def run(self, whole: nn.Module, forward: Callable[[], Any]) -> Any:
        """On the borrower, return the result of ``forward``, which uses ``whole``, or its error. Elsewhere ``None``."""
        if not self.is_borrower:
            while (name := self._request(None)) is not None:
                self._lend(name)
            return None
        try:
            borrowing = _Borrowing(whole, lambda name: self._lend(self._request(name)))
            with borrowing, register_module_parameter_registration_hook(borrowing.note_new_weight):
                return forward()
        except Exception as error:
            return error
        finally:
            self._request(None)

    def _request(self, name: str | None) -> Any:
        return self._ranks.world.all_gather(name)[self._borrower]

    def _lend(self, name: str) -> Any:
        stage = self._layout.owner(name)
        lender, tensor = stage.rank if stage else self._borrowing_rank, None
        if lender == self._ranks.pp_rank:
            tensor = self._tensors.get(name)
            tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if not self._is_in_its_pipeline:
            return None
        if lender == self._borrowing_rank:
            return None if tensor is None else tensor.detach().clone()
        if lender == self._ranks.pp_rank:
            self._links.send(self._borrowing_rank, None, Message.of(tensor))
            self._links.flush()
        return self._links.read(lender)[1].item() if self._borrowing_rank == self._ranks.pp_rank else None


class _Borrowing(TorchFunctionMode):
    def __init__(self, whole: nn.Module, borrow: Callable[[str], torch.Tensor | None]) -> None:
        super().__init__()
        self._borrow = borrow
        self._tensors = list(_named_tensors(whole))
        self._names = {id(tensor): name for name, tensor in reversed(self._tensors)}
        self._weights: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._buffers: dict[str, torch.Tensor] = {}
        self._new_weights: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()

    def note_new_weight(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        """A forward may build a module, as BigBird does when it changes its attention for a short text."""
        self._new_weights[id(weight)] = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", func) if func.__name__ == "__get__" else func, "__name__", "")
        if name == "grad_fn" or (name in FORM and name != "dtype"):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        name = self._names.get(id(tensor))
        if name is None:
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._new_weights:
                raise LayoutError("it reaches a weight through a plain list, a closure or a global, past its stage")
            return tensor
        kept = self._weights if isinstance(tensor, nn.Parameter) else self._buffers  # A forward may write to a buffer.
        if name not in kept:
            if (borrowed := self._borrow(name)) is None:
                raise LayoutError(f"no stage has {name!r} any more")
            kept[name] = borrowed
        if len(self._weights) > _KEPT_WEIGHTS:
            self._weights.popitem(last=False)
        return kept[name]


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    canonical = canonical_names(model)
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (vars(module) | module._buffers | module._parameters).items():
            if isinstance(tensor, torch.Tensor):
                yield canonical(f"{path}.{leaf}".lstrip(".")), tensor
