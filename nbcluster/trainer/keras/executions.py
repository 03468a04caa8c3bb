"""An epoch's calls of `train_function` or `test_function`.

Reading a step's logs waits for the device, which then idles until the next step is launched. So
where no callback needs them at once, the host runs ahead and reads several steps' logs together.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from nbcluster.keras_compat import TENSORBOARD_WRITES_EACH_BATCH
from nbcluster.trainer.keras.epoch_iterator import EpochIterator
from nbcluster.trainer.keras.stepper import Launched, Stepper

# How long curves and controls may lag behind, and how many batches may be on the device meanwhile.
AHEAD_SECONDS, MOST_AHEAD = 0.25, 32


class Execution(NamedTuple):
    begin: int
    end: int
    logs: Any
    # Whether the model is as this one has left it, so that the loop may pause, save or end here.
    is_latest: bool


def executions(
    function: Any,
    epoch: EpochIterator,
    on_begin: Callable[[int], None],
    callbacks: Sequence[Any],
    mode: str,
) -> Iterator[Execution]:
    waits = any(_needs_each_step(each, mode) for each in callbacks)
    # One rank alone may have such a callback.
    if _can_run_ahead(function) and not function.seam.gang.any(waits, "ahead"):
        yield from _ahead(function, epoch, on_begin)
        return
    with epoch.catch_stop_iteration():
        for begin, end, batches in epoch:
            on_begin(begin)
            yield Execution(begin, end, function(batches), is_latest=True)


def _can_run_ahead(function: Any) -> bool:
    """`--balance` times each step."""
    seam = function.seam if isinstance(function, Stepper) else None
    return bool(seam and seam.gang.has_devices and not seam.cell.spec.balance)


def _needs_each_step(callback: Any, mode: str) -> bool:
    kind, library = type(callback), keras.callbacks
    if kind in (library.ModelCheckpoint, library.BackupAndRestore):
        return bool(callback.save_freq != "epoch")
    if kind is library.TensorBoard:
        writes = TENSORBOARD_WRITES_EACH_BATCH or callback.update_freq != "epoch"
        return bool(writes or callback._should_trace)
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if mode == "train" else []
    return kind is not library.ProgbarLogger and any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(library.Callback, hook)
        for hook in hooks
    )


def _ahead(
    stepper: Stepper, epoch: EpochIterator, on_begin: Callable[[int], None]
) -> Iterator[Execution]:
    steps: list[tuple[int, int]] = []
    launched: list[Launched] = []
    most = max(MOST_AHEAD // epoch.steps_per_execution, 1)
    count, began = 1, time.perf_counter()
    with epoch.catch_stop_iteration():
        for begin, end, batches in epoch:
            on_begin(begin)
            launched.append(stepper.launch(batches, is_last=len(launched) + 1 == count))
            steps.append((begin, end))
            if launched[-1].is_last:
                for step, logs in zip(steps, stepper.read(launched), strict=True):
                    yield Execution(*step, logs, is_latest=step == steps[-1])
                # All ranks must read after the same steps, since only there do they take controls.
                fitting = AHEAD_SECONDS * len(steps) / (time.perf_counter() - began)
                count = int(stepper.seam.gang.broadcast([min(max(fitting, 1), most)])[0])
                steps, launched, began = [], [], time.perf_counter()
    # The input has moved past the epoch, so a control has to wait for the epoch's end.
    for step, logs in zip(steps, stepper.read(launched) if launched else (), strict=True):
        yield Execution(*step, logs, is_latest=False)
