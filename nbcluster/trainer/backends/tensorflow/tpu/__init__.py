"""`--strategy tpu`: stock Keras under a stock TPUStrategy, on one worker.

The overrides in `tf/` were written for CPUs and GPUs, so a TPU's trainer never imports them.
"""

from nbcluster.trainer.backends.tensorflow.tpu.backend import Backend

__all__ = ["Backend"]
