"""Keras on PyTorch. There is no default process group, or Keras would wrap each model in DDP."""
