"""Giving a run to the scheduler: a new one, a stored one to resume, or a fork."""
