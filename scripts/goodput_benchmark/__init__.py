"""The parts of ``scripts/benchmark_goodput.py`` that its jobs import."""
