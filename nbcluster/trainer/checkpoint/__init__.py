"""When a training loop is saved, what it has changed, and skipping to that point again."""
