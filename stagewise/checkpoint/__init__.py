"""Checkpoints that are audited before they count and verified when they are read."""
