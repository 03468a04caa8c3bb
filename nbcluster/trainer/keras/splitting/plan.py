"""How one batch is shared out, and how each replica's part of a value adds up to the whole."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


def rows_of(replica: Any, replicas: int, total: Any, minimum: Any = min) -> tuple[Any, Any]:
    """Where a replica's rows start and end. The first replicas take the odd ones."""
    each, odd = total // replicas, total % replicas
    return replica * each + minimum(replica, odd), (replica + 1) * each + minimum(replica + 1, odd)


class Share(NamedTuple):
    """A replica's rows of the batch. With `copies` above 1, every replica has all of them."""

    start: Any
    rows: Any
    total: Any
    copies: Any

    @classmethod
    def of(cls, replica: int, replicas: int, total: int, *, whole: bool) -> "Share":
        # Layers and losses misbehave on an empty batch, so no replica ever gets one.
        if whole or total < replicas:
            return cls(0, total, total, replicas)
        start, end = rows_of(replica, replicas, total)
        return cls(start, end - start, total, 1)


class Rule(Enum):
    """What a replica's value is, compared with the value for the whole batch."""

    MEAN = auto()  # a mean over its own rows, or the same on every replica
    SUM = auto()  # its rows' part of a sum
    SCALED_MEAN = auto()  # a mean, divided by the number of replicas
    GATHER = auto()  # a loss that needs every replica's rows
    DENSE = auto()  # a sparse gradient whose rows are not each one sample's, as with positions


class Slot(NamedTuple):
    """A value that a step combines: the `number`th of its kind and name."""

    kind: str
    name: str
    number: int


@dataclass
class Plan:
    """What the split check found out about a step function."""

    # What Keras's losses return, and gradients are taken to be: means in `fit`, as in one
    # process, and sums in `strategy.run`, as TensorFlow's guide teaches.
    default: Rule = Rule.MEAN
    rules: dict[Slot, Rule] = field(default_factory=dict)
    # The step does not split by sample, so every replica computes all of each batch.
    whole: bool = False
    # Keras's own layers on dense input: a sparse gradient has as many rows for every sample.
    is_plain: bool = False
