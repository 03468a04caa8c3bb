"""The one way to start a Dask node: `lifecycle` builds it, runs it and closes it.

The routes differ in how they get their settings and how they are told to stop: `local` (a local
cluster), `__main__` (SSH, and a scheduler next to the notebook), `container`, and the commands
`nbcluster serve` and `join`.
"""
