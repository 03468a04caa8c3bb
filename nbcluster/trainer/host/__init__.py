"""What Keras on JAX and on PyTorch have in common: all but the step. Batches are NumPy arrays."""
