"""Live models, optimizers and user state as values keyed by FQN, and back."""

from stagewise.checkpoint.state.items import Item as Item
from stagewise.checkpoint.state.items import Kind as Kind
from stagewise.checkpoint.state.items import collect as collect
