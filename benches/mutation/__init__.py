"""The parts of the benchmark in mutants.py."""
