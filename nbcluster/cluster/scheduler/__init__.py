"""The scheduler's side: the life cycle of runs, the queue, recovery and records."""
