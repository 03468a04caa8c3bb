"""What kernels, the scheduler, workers and trainers say to one another."""
