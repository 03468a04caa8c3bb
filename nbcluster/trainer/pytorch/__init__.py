"""What plain PyTorch and Keras on PyTorch have in common."""
