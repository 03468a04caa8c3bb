"""Packing many tensors into one, so that a step needs a single collective."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbcluster.trainer.tf_io.tensors import Tensor

Buffers = dict[str, Tensor]
# Takes a tensor back out of the summed buffers. It refers to no tensor of the graph that added it.
Handle = Callable[["Reduced"], Tensor]

_DYNAMIC, _EARLY = "sizes", "early"


class Bucket:
    """There is a buffer for each dtype on the wire; an ordinary step uses float32 alone.

    What is `early` has buffers of its own, which go first and in the order of that number.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, list[Tensor]] = {}
        self._sizes: dict[str, list[Any]] = {}
        self._shapes: list[Tensor] = []

    def add(self, value: Tensor, wire: Any = None, early: int | None = None) -> Handle:
        dtype, shape = value.dtype, value.shape
        wire = wire or wire_dtype(dtype)
        buffer = wire.name if early is None else f"{_EARLY} {early:02} {wire.name}"
        parts = self._buffers.setdefault(buffer, [])
        index = len(parts)
        parts.append(tf.reshape(tf.cast(value, wire), [-1]))
        self._sizes.setdefault(buffer, []).append(shape.num_elements())
        dynamic = None if shape.is_fully_defined() else len(self._shapes)
        if dynamic is not None:
            self._shapes.append(tf.shape(value))

        def handle(reduced: Reduced) -> Tensor:
            part = reduced.parts[buffer][index]
            part = tf.reshape(part, shape if dynamic is None else reduced.shapes[dynamic])
            return tf.cast(part if dtype.is_floating else tf.round(part), dtype)

        return handle

    def flatten(self) -> tuple[Buffers, dict[str, Any]]:
        """The buffers to sum, and the layout, which stays on this replica."""
        buffers = {name: tf.concat(parts, 0) for name, parts in sorted(self._buffers.items())}
        sizes = {
            name: tf.stack([tf.size(part) for part in self._buffers[name]])
            for name, known in self._sizes.items()
            if None in known
        }
        return buffers, {_DYNAMIC: sizes, "shapes": self._shapes}

    def unflatten(self, buffers: Buffers, layout: dict[str, Any]) -> "Reduced":
        parts = {
            name: tf.split(buffer, layout[_DYNAMIC].get(name, sizes), num=len(sizes))
            for name, buffer in buffers.items()
            for sizes in [self._sizes[name]]
        }
        return Reduced(parts, layout["shapes"])


class Reduced:
    def __init__(self, parts: dict[str, list[Tensor]], shapes: list[Tensor]) -> None:
        self.parts, self.shapes = parts, shapes


def is_early(buffer: str) -> bool:
    return buffer.startswith(_EARLY)


def wire_dtype(dtype: Any) -> Any:
    """Integers travel as float32 too, which is exact up to 2**24."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def place_rows(value: Tensor, start: Tensor, total: Tensor) -> Tensor:
    """`value` at row `start` among zeros. The sum of these over replicas is their concatenation."""
    padding = [[start, total - start - tf.shape(value)[0]]] + [[0, 0]] * (value.shape.rank - 1)
    return tf.pad(value, padding)
