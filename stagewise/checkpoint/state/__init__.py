"""Live models, optimizers and user state as values keyed by FQN, and back."""
