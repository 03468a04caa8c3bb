"""Where a `tf.data` pipeline stands between two passes over it.

A reshuffle draws its next order whenever an iterator is made, so making as many iterators brings
it to the same point with no element read. Random augmentation counts its draws in variables.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops

from nbcluster.trainer.backends.tensorflow import pushdown
from nbcluster.trainer.backends.tensorflow.batches import batch_of, in_order
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.variables import copies
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras.seam import Batch, Source

_DRAWS_AN_ORDER = re.compile("Shuffle|RandomDataset")
# After a shuffle, these decide for themselves when it is next asked for an order.
_HIDES_PASSES = re.compile("Repeat|Cache|Concatenate|Snapshot")
_HAS_HIDDEN_STATE = re.compile("PyFunc|GeneratorDataset")


class DatasetSource(Source):
    def __init__(self, dataset: Any, gang: Gang | None) -> None:
        """With a gang, it decodes only this rank's rows if the pipeline allows that."""
        self._dataset, self._ordered = dataset, in_order(dataset)
        self._own_rows = gang and pushdown.decode_own_rows(dataset, gang)

    def epoch(self) -> Iterator[Batch]:
        # The iterator is made now, as Keras makes it, since each one advances a reshuffle.
        return self._own_rows() if self._own_rows else map(batch_of, iter(self._ordered))

    def can_jump(self) -> bool:
        return can_jump(self._dataset)

    def save(self) -> Any:
        return save(self._dataset)

    def load(self, saved: Any) -> None:
        load(self._dataset, saved)

    def own_objects(self) -> set[int]:
        return set(map(id, (*_shuffles(self._dataset), *_counters(self._dataset))))


def _stages(dataset: Any) -> list[Any]:
    """Each once, and after all that it reads from."""
    found: dict[int, Any] = {}

    def visit(stage: Any) -> None:
        if id(stage) not in found:
            parts = vars(stage).get("_parts")
            for source in [parts] if parts is not None else stage._inputs():
                visit(source)
            found[id(stage)] = stage

    visit(dataset)
    return list(found.values())


def _names(stage: Any) -> list[str]:
    """A data set from the notebook is one stage here, and lists the operations of its graph."""
    names: list[str] = vars(stage).get("_operations", [type(stage).__name__])
    return names


def _shuffles(dataset: Any) -> list[Any]:
    return [s for s in _stages(dataset) if any(map(_DRAWS_AN_ORDER.search, _names(s)))]


def _functions(dataset: Any) -> list[Any]:
    return [wrapper.function for stage in _stages(dataset) for wrapper in stage._functions()]


def _counters(dataset: Any) -> list[Any]:
    wrappers = [wrapper for stage in _stages(dataset) for wrapper in stage._functions()]
    # `randomness` adds the first; Keras's random layers have the second.
    variables = (v for w in wrappers for v in (*vars(w).get("counters", ()), *w.function.variables))
    return [c for v in variables for c in copies(v) if c.dtype.is_integer and c.shape.rank < 2]


def can_jump(dataset: Any) -> bool:
    """Whether `save` holds all of its state. If not, only reading it again gets there."""
    names = [name for stage in _stages(dataset) for name in _names(stage)]
    first = next((i for i, name in enumerate(names) if _DRAWS_AN_ORDER.search(name)), len(names))
    for function in _functions(dataset):
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        if any(_HAS_HIDDEN_STATE.search(node.op) for node in nodes):
            return False
    # In a data set from the notebook, the variables are out of reach.
    is_hidden = any(_HAS_HIDDEN_STATE.search(name) or "AssignAdd" in name for name in names)
    return not is_hidden and not any(map(_HIDES_PASSES.search, names[first:]))


def save(dataset: Any) -> tuple[list[int], list[Any]]:
    passes = [vars(stage).get("_passes", 0) for stage in _shuffles(dataset)]
    return passes, [counter.numpy() for counter in _counters(dataset)]


def load(
    dataset: Any,
    saved: tuple[list[int], list[Any]],
    spared: Collection[int] = (),
    notice: Callable[[str], None] = lambda text: None,
) -> None:
    passes, values = saved
    is_behind = False
    # Last first, since its iterators also advance those before it.
    for stage, count in reversed(list(zip(_shuffles(dataset), passes, strict=False))):
        while id(stage) not in spared and vars(stage).get("_passes", 0) < count:
            is_behind = True
            iter(vars(stage).get("_moved", [stage])[0])
    for counter, value in zip(_counters(dataset), values, strict=False):
        if id(counter) not in spared:
            counter.assign(value)
    if is_behind and not can_jump(dataset):
        notice(
            "A data set that this loop reads could not be brought to just where it was, so its "
            "order from here on may differ from an undisturbed run's."
        )


def install() -> None:
    override(iterator_ops.OwnedIterator, "_create_iterator", _count_pass)


def _count_pass(original: Any, iterator: Any, dataset: Any) -> None:
    original(iterator, dataset)
    if tf.executing_eagerly():
        for stage in _stages(dataset):
            # `pushdown` puts a copy of a shuffle in its place.
            for shuffle in vars(stage).get("_stands_for", ()) or _own(stage):
                vars(shuffle)["_passes"] = vars(shuffle).get("_passes", 0) + 1


def _own(stage: Any) -> list[Any]:
    return [stage] if any(map(_DRAWS_AN_ORDER.search, _names(stage))) else []
