"""Looking at, verifying, repairing and converting checkpoints in one process. Each function returns plain data."""
