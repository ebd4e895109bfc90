"""The parts of bench_kinds.py."""
