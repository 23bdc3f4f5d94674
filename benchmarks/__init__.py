"""Benchmarks. Each is run with `python -m benchmarks.NAME`."""
