"""Packing many tensors into one, so that a step needs a single collective."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.gang import Tensor

Holds = dict[str, Tensor]
# Takes a tensor back out of the summed holds. It refers to no tensor of the loading graph.
Ticket = Callable[["Arrival"], Tensor]

_DYNAMIC = "sizes"


class Cargo:
    """There is a hold for each dtype on the wire; an ordinary step uses float32 alone."""

    def __init__(self) -> None:
        self._holds: dict[str, list[Tensor]] = {}
        self._sizes: dict[str, list[Any]] = {}
        self._shapes: list[Tensor] = []

    def load(self, value: Tensor, wire: Any = None) -> Ticket:
        dtype, shape = value.dtype, value.shape
        hold = (wire or wire_dtype(dtype)).name
        parts = self._holds.setdefault(hold, [])
        index = len(parts)
        parts.append(tf.reshape(tf.cast(value, hold), [-1]))
        self._sizes.setdefault(hold, []).append(shape.num_elements())
        dynamic = None if shape.is_fully_defined() else len(self._shapes)
        if dynamic is not None:
            self._shapes.append(tf.shape(value))

        def ticket(arrival: Arrival) -> Tensor:
            part = arrival.parts[hold][index]
            part = tf.reshape(part, shape if dynamic is None else arrival.shapes[dynamic])
            return tf.cast(part if dtype.is_floating else tf.round(part), dtype)

        return ticket

    def seal(self) -> tuple[Holds, dict[str, Any]]:
        """The holds to sum, and the layout, which stays on this replica."""
        holds = {name: tf.concat(parts, 0) for name, parts in sorted(self._holds.items())}
        sizes = {
            name: tf.stack([tf.size(part) for part in self._holds[name]])
            for name, known in self._sizes.items()
            if None in known
        }
        return holds, {_DYNAMIC: sizes, "shapes": self._shapes}

    def arrive(self, holds: Holds, layout: dict[str, Any]) -> "Arrival":
        parts = {
            name: tf.split(hold, layout[_DYNAMIC].get(name, sizes), num=len(sizes))
            for name, hold in holds.items()
            for sizes in [self._sizes[name]]
        }
        return Arrival(parts, layout["shapes"])


class Arrival:
    def __init__(self, parts: dict[str, list[Tensor]], shapes: list[Tensor]) -> None:
        self.parts, self.shapes = parts, shapes


def wire_dtype(dtype: Any) -> Any:
    """Integers travel as float32 too, which is exact up to 2**24."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def place_rows(value: Tensor, start: Tensor, total: Tensor) -> Tensor:
    """`value` at row `start` among zeros. The sum of these over replicas is their concatenation."""
    padding = [[start, total - start - tf.shape(value)[0]]] + [[0, 0]] * (value.shape.rank - 1)
    return tf.pad(value, padding)
