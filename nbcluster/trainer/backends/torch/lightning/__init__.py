"""Lightning, under either of its names."""
