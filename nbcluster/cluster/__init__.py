"""What runs inside Dask: the scheduler plugin, the worker plugin and local nodes."""
