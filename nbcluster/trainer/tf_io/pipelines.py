"""Where a `tf.data` pipeline stands between two passes over it.

A reshuffle draws its next order whenever an iterator is made, so making as many iterators brings
it to the same point with no element read. Random augmentation counts its draws in variables.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.keras.seam import Batch, Source
from nbcluster.trainer.tf_io.batches import batch_of, in_order
from nbcluster.trainer.tf_io.iterators import elements
from nbcluster.trainer.tf_io.tensors import copies

# After a shuffle, these decide for themselves when it is next asked for an order.
_HIDES_PASSES = re.compile("Repeat|Cache|Concatenate|Snapshot|Shuffle")
_HAS_HIDDEN_STATE = re.compile("PyFunc|GeneratorDataset")


class DatasetSource(Source):
    """Every rank reads all of it."""

    def __init__(
        self, dataset: Any, obstacle: str | None = None, length: int | None = None
    ) -> None:
        self._length = length
        self._dataset, self._ordered, self._obstacle = dataset, in_order(dataset), obstacle
        shapes = (getattr(spec, "shape", None) for spec in tf.nest.flatten(dataset.element_spec))
        self.has_open_rows = any(shape and shape.rank and shape[0] is None for shape in shapes)

    def epoch(self) -> Iterator[Batch]:
        return map(batch_of, elements(self._ordered, self._dataset, self._length))

    def obstacle(self) -> str | None:
        return self._obstacle

    def can_jump(self) -> bool:
        return can_jump(self._dataset)

    def save(self) -> Any:
        return save(self._dataset)

    def load(self, saved: Any) -> None:
        load(self._dataset, saved)

    def own_objects(self) -> set[int]:
        return set(map(id, (*_shuffles(self._dataset), *_counters(self._dataset))))


def _shuffles(dataset: Any) -> list[Any]:
    return list(filter(hooks.draws_an_order, hooks.stages(dataset)))


def _functions(dataset: Any) -> list[Any]:
    return [wrapper.function for stage in hooks.stages(dataset) for wrapper in stage._functions()]


def python_tokens(dataset: Any) -> set[str]:
    """The names under which TensorFlow knows the Python functions that it calls."""
    tokens = {node.attr["token"].s.decode() for node in _nodes(dataset) if "PyFunc" in node.op}
    return tokens.union(*(vars(stage).get("_python_tokens", ()) for stage in hooks.stages(dataset)))


def _nodes(dataset: Any) -> Iterator[Any]:
    for function in _functions(dataset):
        graph = function.graph.as_graph_def()
        yield from (*graph.node, *(node for f in graph.library.function for node in f.node_def))


def _counters(dataset: Any) -> list[Any]:
    wrappers = [wrapper for stage in hooks.stages(dataset) for wrapper in stage._functions()]
    # `randomness` adds the first; Keras's random layers have the second.
    variables = (
        *(v for w in wrappers for v in vars(w).get("counters", ())),
        *hooks.variables(dataset),
    )
    return [c for v in variables for c in copies(v) if c.dtype.is_integer and c.shape.rank < 2]


@contextlib.contextmanager
def counters_kept(dataset: Any) -> Iterator[None]:
    before = [(counter, counter.numpy()) for counter in _counters(dataset)]
    yield
    for counter, value in before:
        counter.assign(value)


def can_jump(dataset: Any) -> bool:
    """Whether `save` holds all of its state. If not, only reading it again gets there."""
    names = [name for stage in hooks.stages(dataset) for name in hooks.operations(stage)]
    first = next(
        (i for i, name in enumerate(names) if hooks.DRAWS_AN_ORDER.search(name)), len(names)
    )
    if any(_HAS_HIDDEN_STATE.search(node.op) for node in _nodes(dataset)):
        return False
    # In a data set from the notebook, some variables may be out of reach.
    is_hidden = any(_HAS_HIDDEN_STATE.search(name) or "AssignAdd" in name for name in names)
    is_hidden |= any("ShuffleAndRepeat" in name for name in names)
    return not is_hidden and not any(map(_HIDES_PASSES.search, names[first + 1 :]))


def save(dataset: Any) -> tuple[list[int], list[Any]]:
    passes = [hooks.passes(stage) for stage in _shuffles(dataset)]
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
        if id(stage) not in spared and hooks.passes(stage) < count:
            is_behind = True
            hooks.advance(stage, count)
    for counter, value in zip(_counters(dataset), values, strict=False):
        if id(counter) not in spared:
            counter.assign(value)
    if is_behind and not can_jump(dataset):
        notice(
            "A data set that this loop reads could not be brought to just where it was, so its "
            "order from here on may differ from an undisturbed run's."
        )
