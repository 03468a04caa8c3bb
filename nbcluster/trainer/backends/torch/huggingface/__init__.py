"""Accelerate, and the Trainer of transformers that is built on it."""
