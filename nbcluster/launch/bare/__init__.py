"""Machines with only a Python: the notebook sends a bundle, which builds an environment there."""
