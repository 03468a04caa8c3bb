"""A cluster as Pods."""
