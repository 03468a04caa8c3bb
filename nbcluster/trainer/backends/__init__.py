"""A package for each framework. Each provides `trainer/backend.py`'s `Backend`."""
