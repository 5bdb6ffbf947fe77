"""The parts of ``benchmarks/planning.py``."""
