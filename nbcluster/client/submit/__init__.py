"""Turning a cell and its namespace into a run's spec."""
