"""The lines with which tutorials set TensorFlow's devices up, in a trainer that has done so."""

from functools import partial
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.core.overrides import override_everywhere


def install(context: Context) -> None:
    config = tf.config
    override_everywhere(config.experimental.set_memory_growth, partial(_set_growth, context))
    for function in (
        *(config.set_visible_devices, config.set_logical_device_configuration),
        config.threading.set_intra_op_parallelism_threads,
        config.threading.set_inter_op_parallelism_threads,
    ):
        override_everywhere(function, partial(_unless_too_late, context))


def _set_growth(context: Context, original: Any, device: Any, enable: bool) -> None:
    """A trainer's GPU memory grows as it is needed, unless its worker says otherwise."""
    if not context.running or getattr(device, "device_type", None) != "GPU":
        original(device, enable)


def _unless_too_late(context: Context, original: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except RuntimeError:
        if not context.running:
            raise
        context.cell.outbox.notice(
            f"`{original.__name__}` had no effect: a trainer's devices and threads are set before "
            "its first cell. Set CUDA_VISIBLE_DEVICES or TF_NUM_INTRAOP_THREADS on the workers."
        )
