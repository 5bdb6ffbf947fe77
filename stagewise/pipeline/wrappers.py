"""Names without the prefixes that torch.compile, activation checkpointing and DDP add."""

from collections.abc import Callable
from typing import Any

from torch import nn

# Matched by name: nobody calls a child so, and torch.compile's wrapper class takes seconds to import.
RESERVED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# Matched by type: many models have a child of their own that is called ``module``.
_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def canonical_names(module: nn.Module) -> Callable[[str], str]:
    """Return a function from a key of ``module``, wrapped in any way and at any depth, to the unwrapped name.

    It takes the keys of ``state_dict()`` and of ``named_parameters()`` alike, although activation checkpointing
    hides its prefix in the first and not in the second.
    """
    replicated = _replicated_paths(module)

    def canonical(key: str) -> str:
        path = tuple(piece for piece in key.split(".") if piece not in RESERVED)
        if not replicated:
            return ".".join(path)
        return ".".join(piece for end, piece in enumerate(path, 1) if path[:end] not in replicated)

    return canonical


def without_peft(model: Any) -> Any:
    """The model inside peft's wrapper, or else the model itself. It does not import peft."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _replicated_paths(root: nn.Module) -> set[tuple[str, ...]]:
    """The paths, less reserved names, that end in a data-parallel wrapper's ``module``."""
    found = set()
    pending: list[tuple[tuple[str, ...], nn.Module]] = [((), root)]
    while pending:
        path, module = pending.pop()
        if isinstance(module, _REPLICATORS):
            found.add((*path, "module"))
        for name, child in module._modules.items():
            if child is not None and child._modules:
                pending.append((path if name in RESERVED else (*path, name), child))
    return found
