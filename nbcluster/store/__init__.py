"""Stored runs: their format, writing one as it trains, and reading it back."""
