"""A run and its forks in the notebook: whose results it is to have, and whose it has."""
