"""Following a run or a sweep from its cell."""
