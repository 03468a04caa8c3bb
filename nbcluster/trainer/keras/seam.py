"""All that Keras's loops ask of a back end.

The seam is the whole step, and not its gradient: under JAX a step is a pure function, so nothing
can be hooked inside it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from nbcluster.trainer.backend import Cell
from nbcluster.trainer.core.gang import Gang

OF_A_GENERATOR = "a generator gives its batches only one after another"


@dataclass(eq=False)
class Batch:
    """A global batch, from which a rank takes only its own rows."""

    total: int
    # The rows from start to end, as tensors in the structure that the step function takes.
    rows: Callable[[int, int], Any]
    # Checksums of the input and of the target. They are the same on any number of ranks.
    checksums: Callable[[], list[float]]
    # False if its tensors differ in length, and so have no rows in common.
    divisible: bool = True
    # Whether the step must not know its number of rows beforehand.
    has_open_rows: bool = False
    # Cheaper ones, for ranks to compare, if `checksums` would have to decode other ranks' rows.
    raw_checksums: Callable[[], list[float]] | None = None
    # The batch after it, if that has been drawn so that it can be on its way to the devices.
    following: "Batch | None" = None
    # How many batches like it to launch in one call.
    together: int = 1

    def whole(self) -> Any:
        return self.rows(0, self.total)


class Reading(NamedTuple):
    """How an input will be read."""

    # What each rank needs: its rows of every batch, its turn of whole batches, or (None) all.
    share: Literal["rows", "batches"] | None
    # Whether each pass goes on to the end, and not only for a number of steps.
    reads_all: bool


class Source:
    """Where batches come from. By default it has no state that a checkpoint could hold."""

    # Whether it declares no size for its batches.
    has_open_rows = False

    def epoch(self) -> Iterator[Batch]:
        raise NotImplementedError

    def glimpse(self) -> Iterator[Batch]:
        """An epoch of which only the first batch will be read."""
        return self.epoch()

    def obstacle(self) -> str | None:
        """The step that has every rank prepare every row, and why, if there is one."""
        return None

    def can_jump(self) -> bool:
        """Whether `save` holds all of its state. If not, only reading it again gets there."""
        return False

    def save(self) -> Any:
        return None

    def load(self, saved: Any) -> None:
        pass

    def own_objects(self) -> set[int]:
        """The ids of what reading it advances, which a checkpoint must then leave alone."""
        return set()


class StepResults(NamedTuple):
    # Of each launch's last step. They are for the whole batch, and equal on all ranks.
    logs: list[Any]
    # Whether rank 0 has a control to apply.
    has_control: bool
    rows: int
    own_rows: int
    # The steps, and their wait for other ranks if that is known. None if one was also compiled.
    seconds: tuple[float, float | None] | None


class StepFunction(Protocol):
    def launch(self, batches: Sequence[Batch], has_control: bool | None) -> Any:
        """Start a step for each batch, without waiting for the devices.

        `has_control` says whether this rank has one. It is None if more launches precede `read`.
        """

    def read(self, launches: Sequence[Any]) -> StepResults:
        """Wait for them."""


class Seam(Protocol):
    # Whether batch normalization may see only a replica's own rows.
    has_own_statistics: bool

    @property
    def cell(self) -> Cell: ...

    @property
    def gang(self) -> Gang: ...

    def can_take_turns(self, model: Any) -> bool:
        """At `predict`. Not where the other ranks would not follow, as in a thread of the cell's
        own, or if each has only a part of the model."""

    # Placing a batch.

    def whole_input(self, x: Any) -> Any:
        """All of an input that the cell has already shared out."""

    def source(self, adapter: Any, reading: Reading) -> Source:
        """For any of Keras's data adapters but that for arrays."""

    def begin_pass(self, adapter: Any, *, is_read: bool) -> None:
        """Draw the random numbers that Keras's own iterator would. It also opens one as an epoch
        ends, which is not read."""

    def column(self, array: Any) -> Callable[[np.ndarray], Any]:
        """A function from row numbers to a tensor, converted as Keras converts it."""

    def batch(self, data: Any) -> Batch: ...

    # The steps.

    def build(self, model: Any, first: Callable[[], Batch]) -> None:
        """As `fit` or `evaluate` begins. `first` draws a batch, and so moves a shuffle on."""

    def set_mode(self, model: Any, *, training: bool) -> None:
        """Where Keras's own loops tell a model's PyTorch modules whether they train."""

    def step_function(self, model: Any, function: Callable[[Any], Any]) -> StepFunction:
        """For a model's `train_step` or `test_step`. It gives what one process would."""

    def predict_function(self, model: Any) -> Callable[[list[Any]], Any]:
        """The outputs for a list of whole batches' data. A whole model needs no collective."""

    def concatenate(self, outputs: Sequence[Any]) -> Any:
        """One of a model's outputs for several batches, as `predict` returns it."""

    # State.

    def read(self, variable: Any) -> list[np.ndarray]:
        """Its value on each of this rank's devices."""

    def write(self, variable: Any, values: Sequence[np.ndarray]) -> None:
        """The values are dealt to the devices in turn."""

    def own_variables(self, value: object) -> list[Any] | None:
        """Those of a variable or generator that is the back end's, which Keras does not track."""
