"""Keras on TensorFlow. Each override says why it is needed, and `backend.py` installs them."""
