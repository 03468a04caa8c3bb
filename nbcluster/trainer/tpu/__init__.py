"""`--strategy tpu`: stock Keras under a stock TPUStrategy, on one worker.

The overrides in `tf/` were written for CPUs and GPUs, so a TPU's trainer never imports them.
"""

from nbcluster.trainer.tpu.runtime import Runtime

__all__ = ["Runtime"]
