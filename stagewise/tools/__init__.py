"""Looking at, checking, mending and converting checkpoints in one process. Each function returns plain data."""
