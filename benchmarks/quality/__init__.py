"""The parts of the accuracy benchmark, which `benchmarks/accuracy.py` runs."""
