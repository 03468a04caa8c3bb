"""Stored runs, for the notebook: finding them, and going on from them."""
