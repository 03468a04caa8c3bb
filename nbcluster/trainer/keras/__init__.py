"""Keras's loops on a gang, written once. `seam.py` has all that they ask of a back end."""
