"""The parts of ``benchmarks/checkpoints.py``."""
