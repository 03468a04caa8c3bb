"""Installed packages: what an environment has, and how one gets into another. None is imported."""
