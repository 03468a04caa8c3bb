"""TensorFlow's part in losses on part of a batch.

Keras divides a mean loss by the number of replicas. That is wrong for uneven parts, masks and
weighted means, and halves a loss that the cell computes outside any step.
"""

from functools import partial
from typing import Any

import tensorflow as tf

from nbcluster.keras_compat import loss as loss_module
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.keras.splitting import losses
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor


def install(context: Context) -> None:
    for name in ("scale_loss_for_distribution", "unscale_loss_for_distribution"):
        override(loss_module, name, lambda original, value: value)
    losses.install(context)
    override_everywhere(tf.nn.compute_average_loss, partial(_average_loss, context))
    override_everywhere(tf.nn.scale_regularization_loss, partial(_regularization_loss, context))


def _average_loss(
    context: Context,
    original: Any,
    per_example_loss: Tensor,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> Tensor:
    """TensorFlow takes the global batch to be the replica's times the number of replicas."""
    if global_batch_size is None:
        global_batch_size = tf.shape(per_example_loss)[0]
        if step := context.splitting_step:
            mean = original(per_example_loss, sample_weight, global_batch_size)
            return step.convert(mean, Rule.MEAN, step.plan.default)
    return original(per_example_loss, sample_weight, global_batch_size)


def _regularization_loss(context: Context, original: Any, regularization_loss: Tensor) -> Tensor:
    value, step = tf.reduce_sum(regularization_loss), context.splitting_step
    return step.convert(value, Rule.MEAN, step.plan.default) if step else value
