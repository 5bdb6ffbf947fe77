"""The state dict that ``dcp.save`` and ``dcp.load`` get: the model's FQNs at the top, the optimizer's one level down.

DCP spends tens of microseconds on each top-level key, and an optimizer has a dozen keys for each parameter.
"""

from collections.abc import Mapping
from typing import Any

from stagewise.checkpoint.format.index import Role

_PREFIX = f"{Role.OPTIMIZER}."


class _OptimizerState(dict[str, Any]):
    """Unlike a user's own dict of that name, its keys are names in the checkpoint."""


def nest(by_name: Mapping[str, Any]) -> dict[str, Any]:
    if Role.OPTIMIZER in by_name:
        return dict(by_name)
    state_dict: dict[str, Any] = {}
    optimizer = _OptimizerState()
    for name, value in by_name.items():
        if name.startswith(_PREFIX):
            optimizer[name.removeprefix(_PREFIX)] = value
        else:
            state_dict[name] = value
    if optimizer:
        state_dict[Role.OPTIMIZER.value] = optimizer
    return state_dict


def flatten(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of ``nest``."""
    by_name = dict(state_dict)
    if isinstance(by_name.get(Role.OPTIMIZER), _OptimizerState):
        for name, value in by_name.pop(Role.OPTIMIZER).items():
            by_name[_PREFIX + name] = value
    return by_name
