"""Live models, optimizers and user state as values keyed by FQN, and back."""

from stagewise.checkpoint.state.items import Item, Kind, collect

__all__ = ["Item", "Kind", "collect"]
