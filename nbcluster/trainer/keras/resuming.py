"""What a checkpoint holds of a `fit` in progress, and bringing a new `fit` to that point."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from nbcluster.trainer.checkpoint.saved_loops import SavedLoop
from nbcluster.trainer.keras.epoch_iterator import EpochIterator, Place


@dataclass
class FitState:
    # Steps into the epoch.
    step: int = 0
    place: Place | None = None
    # Of the last step, and of the last epoch.
    step_logs: Any = None
    epoch_logs: Any = None
    # For --sync-every.
    local_steps: int = 0
    last_average: Any = None
    joined_at: int = 0
    velocity: Any = None
    # A callback has ended the training.
    is_over: bool = False
    # The text of each CSVLogger's file, which the next pass will have emptied.
    tables: list[str | None] = field(default_factory=list)


def read_tables(callbacks: list[Any]) -> list[str | None]:
    paths = (Path(logger.csv_file.name) for logger in _loggers(callbacks))
    return [path.read_bytes().decode() if path.is_file() else None for path in paths]


def write_tables(callbacks: list[Any], tables: list[str | None]) -> None:
    for logger, text in zip(_loggers(callbacks), tables, strict=True):
        if text and Path(logger.csv_file.name).is_file():
            logger.csv_file.seek(0)
            logger.csv_file.truncate()
            logger.csv_file.write(text)
            logger.csv_file.flush()
            logger.append_header = False


def _loggers(callbacks: list[Any]) -> list[Any]:
    loggers = (c for c in callbacks if isinstance(c, keras.callbacks.CSVLogger))
    # One that writes to a URL has no file of Python's.
    return [logger for logger in loggers if hasattr(logger.csv_file, "truncate")]


def wind_forward(
    saved: SavedLoop,
    model: Any,
    training: EpochIterator,
    validation: Callable[[int], EpochIterator | None],
    deadline: float,
) -> list[EpochIterator]:
    """Bring the inputs of a `fit` to the checkpoint's place, and give the model all of its
    variables. Returns the inputs that the checkpoint itself must now leave alone."""
    place, wound = saved.own_state.place, [training]

    def validate(epoch: int) -> bool:
        batches = validation(epoch)
        if batches is None or batches.is_in_memory:
            return True
        if batches not in wound and batches.source.can_jump():
            return True
        wound[1:] = [batches]
        batches.reset()
        return batches.read(None, deadline)

    first = training.wind_to(place, deadline, validate)
    if difference := training.difference_from(place, first):
        raise saved.refusal(difference)
    # Optimizers and metrics are built by the first step. All that it changes is then overwritten.
    model.train_function(iter([first]))
    return wound
