"""A run's folder of steps: when to save, what to keep, and what to resume."""
