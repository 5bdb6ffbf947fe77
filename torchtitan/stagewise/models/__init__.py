"""Which model a job trains, and its initial weights."""
