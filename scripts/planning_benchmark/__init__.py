"""The parts of ``scripts/benchmark_planning.py``."""
