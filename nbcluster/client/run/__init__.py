"""Following a run, and fetching what it hands back."""
