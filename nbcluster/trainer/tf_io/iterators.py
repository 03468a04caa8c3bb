"""Reading a `tf.data` pipeline, with no wait at its end.

Ending an iterator waits for its autotuner, which sleeps twice as long each time, up to a minute.
That would round an epoch's time up to the next power of two.
"""

import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from nbcluster.shipping.kinds import hooks


def elements(dataset: Any, original: Any, length: int | None = None) -> Iterator[Any]:
    """`original` is the user's pipeline, from which the other is made. `length` is for one that
    does not know its own, such as Keras makes of a `PyDataset`."""
    length = None if _writes_files(original) else length or int(dataset.cardinality())
    # The iterator is made now, as Keras makes it, since each one advances a reshuffle.
    return _read([iter(dataset)], length)


def _read(holder: list[Any], length: int | None) -> Iterator[Any]:
    """Keras asks for no more than a known length, and so never sees the end."""
    count, is_done = 0, False
    try:
        while True:
            try:
                element = next(holder[0])
            except StopIteration:
                is_done = True
                return
            count += 1
            is_done = count == length
            yield element
    finally:
        # One that is still working must have stopped before the next begins.
        if is_done:
            threading.Thread(target=holder.clear, daemon=True).start()


def _writes_files(dataset: Any) -> bool:
    """Its unfinished files go when the iterator does, and would be in the next one's way."""
    for stage in hooks.stages(dataset):
        name = getattr(stage, "_filename", None)
        is_in_memory = isinstance(name, tf.Tensor) and not name.numpy()
        names = hooks.operations(stage)
        if not is_in_memory and any("Cache" in each or "Snapshot" in each for each in names):
            return True
    return False
