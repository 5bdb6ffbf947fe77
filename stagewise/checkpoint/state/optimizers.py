"""Finding the objects that hold an optimizer's state, and refusing one whose state cannot be found."""

from collections.abc import Sequence

from torch.optim import Optimizer

from stagewise import _torch
from stagewise.errors import ConfigError

Optimizers = Optimizer | Sequence[Optimizer] | None


def as_optimizers(optimizer: Optimizers) -> list[Optimizer]:
    """The optimizers that hold state. Containers such as torchtitan's are opened."""
    if optimizer is None:
        return []
    inner = optimizer if isinstance(optimizer, list | tuple) else getattr(optimizer, "optimizers", None)
    if inner is not None:
        return [found for each in inner for found in as_optimizers(each)]
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer must be a torch optimizer or a list of them, not a {type(optimizer).__name__}.")
    return [optimizer]


def state_holder(optimizer: Optimizer) -> Optimizer:
    """``ZeroRedundancyOptimizer`` has the settings in force, and leaves this rank's state to an inner optimizer."""
    return getattr(optimizer, "optim", optimizer) if hasattr(optimizer, "consolidate_state_dict") else optimizer


def require_visible_state(optimizer: Optimizer) -> None:
    """State is saved by parameter name from ``state`` and ``param_groups``, so any other would be lost."""
    if state_holder(optimizer) is optimizer and (places := _other_places(optimizer)):
        raise ConfigError(
            f"{type(optimizer).__name__} keeps state outside its state and param_groups, in {', '.join(places)}, "
            "and that would be lost. Pass the optimizer that it wraps, or leave it out and put its state_dict() "
            "in per_rank."
        )


def _other_places(optimizer: Optimizer) -> list[str]:
    inner = {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}
    places = [f".{name}" for name, value in inner.items() if value.state is not optimizer.state]
    if type(optimizer).state_dict is not Optimizer.state_dict or _torch.has_state_dict_hooks(optimizer):
        own = optimizer.state_dict()
        seen = ("param_groups", "state") if optimizer.state or not own.get("state") else ("param_groups",)
        places += [f"state_dict()[{key!r}]" for key in own if key not in seen]
    return places
