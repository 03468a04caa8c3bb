"""What a checkpoint holds of a `fit` in progress, and bringing a new `fit` to that point."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from nbcluster.trainer.backends.tensorflow.context import Cell
from nbcluster.trainer.checkpoint.saved_loops import SavedLoop
from nbcluster.trainer.keras.epoch_iterator import Feed, Place


@dataclass
class FitState:
    place: Place
    # Of the last step, and of the last epoch.
    step_logs: Any = None
    epoch_logs: Any = None
    # For --sync-every.
    local_steps: int = 0
    last_average: Any = None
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
    cell: Cell, saved: SavedLoop, feed: Feed, arguments: Mapping[str, Any]
) -> list[Feed]:
    """Bring the inputs of this `fit` to the checkpoint's place, and give the model all of its
    variables. Returns the feeds that the checkpoint itself must now leave alone."""
    model, place = arguments["self"], saved.own_state.place
    deadline, wound = time.monotonic() + cell.spec.limits.replay_seconds, [feed]

    def validate(epoch: int) -> bool:
        data = arguments["validation_data"]
        is_due = model._should_eval(
            arguments["initial_epoch"] + epoch, arguments["validation_freq"]
        )
        if data is None or not is_due:
            return True
        if model._eval_epoch_iterator is None:
            # As Keras makes it, and it then uses this one.
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            model._eval_epoch_iterator = validation = Feed(
                x,
                y=y,
                sample_weight=sample_weight,
                batch_size=arguments["validation_batch_size"] or arguments["batch_size"],
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=arguments["validation_steps"],
                shuffle=False,
            )
            validation.deadline = deadline
            if (
                not isinstance(validation.data_adapter, ArrayDataAdapter)
                and not validation.can_jump
            ):
                wound.append(validation)
        for validation in wound[1:]:
            validation.reset()
            return validation.read(None)
        return True

    first = feed.wind_to(place, deadline, validate)
    if difference := feed.difference_from(place, first):
        raise saved.refusal(difference)
    # Optimizers and metrics are built by the first step. All that it changes is then overwritten.
    model.train_function(iter([first]))
    return wound
