"""Padding a ragged tensor to the longest row of the whole batch, and not of a replica's part."""

from functools import partial
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.bucket import place_rows
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras.splitting.coupling import is_in_a_loop


def install(context: Context) -> None:
    override(tf.RaggedTensor, "to_tensor", partial(_to_tensor, context))


def _to_tensor(
    context: Context,
    original: Any,
    ragged: Any,
    default_value: Any = None,
    name: Any = None,
    shape: Any = None,
) -> Any:
    step, rank = context.splitting_step, ragged.shape.rank
    if step is None or step.plan.whole or tf.is_tensor(shape) or not rank:
        return original(ragged, default_value, name, shape)
    sizes = [None] * rank if shape is None else list(shape)
    open_ = [axis for axis in range(1, rank) if sizes[axis] is None and ragged.shape[axis] is None]
    # Replicas go round a loop, or take a branch, each as its own rows have it.
    if not open_ or is_in_a_loop():
        return original(ragged, default_value, name, shape)
    if not step.is_at_top_level:
        context.cell.outbox.notice(
            "The step pads to the longest row inside a branch or loop, where each replica sees "
            "only its own rows, so the result may differ from one machine's. Pad before the "
            "branch, or to a fixed length."
        )
        return original(ragged, default_value, name, shape)
    own = ragged.bounding_shape(out_type=tf.int32)
    (table,) = step.sum_now([place_rows(own[None], step.gang.replica(), step.gang.replicas)])
    longest = tf.reduce_max(table, 0)
    wanted = [
        tf.cast((longest if axis in open_ else own)[axis] if size is None else size, tf.int64)
        for axis, size in enumerate(sizes)
    ]
    known = [ragged.shape[a] if s is None else tf.get_static_value(s) for a, s in enumerate(sizes)]
    return tf.ensure_shape(original(ragged, default_value, name, tf.stack(wanted)), known)
