"""Benchmarks. `make bench` runs `speed`; docs/performance.md has the results."""
