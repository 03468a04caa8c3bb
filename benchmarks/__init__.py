"""Benchmarks. `make bench` runs `speed`; docs/reference/performance.md has the results."""
