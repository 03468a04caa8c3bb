"""What a checkpoint holds of a `fit` in progress, and bringing a new `fit` to that point."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from nbcluster.trainer.checkpoints import SavedLoop
from nbcluster.trainer.tf import pushdown
from nbcluster.trainer.tf.context import Cell
from nbcluster.trainer.tf.feed import Feed, Place


@dataclass
class FitState:
    place: Place
    # Of the last step, and of the last epoch.
    step_logs: Any = None
    epoch_logs: Any = None
    # For --sync-every.
    local_steps: int = 0
    last_average: Any = None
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


def wind_forward(cell: Cell, saved: SavedLoop, model: Any, feed: Feed, validation: Any) -> None:
    """Bring the input to the checkpoint's place, and give the model all of its variables."""
    place: Place = saved.own_state.place
    first = feed.wind_to(place, cell.spec.limits.replay_seconds)
    if difference := feed.difference_from(place, first):
        raise saved.refusal(difference)
    for data in tf.nest.flatten(validation):
        if isinstance(data, tf.data.Dataset):
            # So that the shuffle which is brought forward is the one that will be read.
            pushdown.decode_own_rows(data, cell.gang)
    # Optimizers and metrics are built by the first step. All that it changes is then overwritten.
    model.train_function(iter([first]))
