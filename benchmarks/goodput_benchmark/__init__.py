"""The parts of ``benchmarks/goodput.py`` that its jobs import."""
