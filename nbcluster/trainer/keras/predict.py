"""`predict`: ranks take turns at whole batches, so each output is just what one process gives."""

from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.backend.tensorflow.trainer import Trainer

from nbcluster.trainer.backends.tensorflow.batches import Batch
from nbcluster.trainer.backends.tensorflow.context import running_cell
from nbcluster.trainer.backends.tensorflow.patching import overrides
from nbcluster.trainer.keras import separability
from nbcluster.trainer.keras.epoch_iterator import Feed, check_agreement
from nbcluster.trainer.keras.fit import meet


@overrides(Trainer, "make_predict_function")
def _make_predict_function(original: Any, model: Any, force: bool = False) -> None:
    """Keras's goes through the strategy, and would gather every replica's copy of the batch."""
    if model.predict_function is not None and not force:
        return
    step = tf.autograph.experimental.do_not_convert(model.predict_step)
    if not model.run_eagerly:
        step = tf.function(step, reduce_retracing=True, jit_compile=model.jit_compile or None)

    def predict_function(batches: list[Any]) -> Any:
        outputs = [step(b.whole() if isinstance(b, Batch) else b) for b in batches]
        if len(outputs) == 1:
            return outputs[0]
        return keras.tree.map_structure(lambda *parts: trainer.concat(list(parts)), *outputs)

    model.predict_function = predict_function


class _WholeBatches(Feed):
    splits = False


@overrides(Trainer, "predict")
def _predict(
    original: Any,
    model: Any,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    cell = running_cell()
    gang = cell.gang
    # Callbacks and stateful layers must see every batch. Another thread has no gang.
    is_shared = tf.distribute.in_cross_replica_context() and gang.ranks > 1
    if not is_shared or callbacks or separability.is_stateful(model):
        return original(model, x, batch_size, verbose, steps, callbacks)

    meet(cell, model, "predict")
    feed = _WholeBatches(x, batch_size=batch_size, steps_per_epoch=steps)
    progress = keras.callbacks.CallbackList(
        add_progbar=verbose != 0, verbose=verbose, epochs=1, steps=feed.num_batches, model=model
    )
    model.make_predict_function()
    progress.on_predict_begin()
    own = {}
    with feed.catch_stop_iteration():
        for index, _, batches in feed:
            batch = next(batches)
            if index == 0:
                check_agreement(batch)
            # Every rank takes the first batch of a model that builds itself from it.
            if index % gang.ranks == gang.rank or not model.built:
                own[index] = model.predict_function([batch])
            progress.on_predict_batch_end(index)
    by_index = {i: out for part in gang.gather_objects(own, "predict") for i, out in part.items()}
    progress.on_predict_end()
    if not by_index:
        raise ValueError("predict was given no data.")
    return keras.tree.map_structure(_concatenate, *(by_index[i] for i in sorted(by_index)))


def _concatenate(*parts: Any) -> Any:
    return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(list(parts)))
