"""A run's progress, speed and Keras scalars."""

import socket
import time
from collections.abc import Mapping
from typing import Any

import psutil
from msgspec.structs import replace

from nbcluster.protocol.events import Progress, RankStatus, TimeSplit
from nbcluster.protocol.history import Moment
from nbcluster.trainer.core.outbox import Outbox

STATUS_SECONDS = 1.0
# Less training than this says little about the network.
_ADVICE_SECONDS = 10


class Reporter:
    """The training thread only counts here. The outbox's thread turns the counts into events."""

    def __init__(self, outbox: Outbox, devices: list[str]) -> None:
        self.outbox = outbox
        self._devices = devices
        self._progress = Progress()
        self._published = self._progress
        self._step = 0
        # Steps on the scalars' axes. They go on counting through a cell's later loops.
        self._batches = 0
        self._epoch_axis = 0
        self._loops = 0
        # Of training, since the last epoch ended. Unlike `_step`, also outside `fit`.
        self.steps_taken = 0
        self._samples = self._own_samples = 0
        self._compute = self._input = self._network = 0.0
        self._has_split = self._knows_network = True
        self._clock: tuple[float, float] | None = None
        self._seconds_left: float | None = None
        self._status_time = self._paused_at = 0.0
        self._status_seconds = STATUS_SECONDS / 2
        outbox.pollers.append(self._poll)

    @property
    def position(self) -> tuple[float, int]:
        steps = self._progress.steps
        return self._epoch_axis + (self._step / steps if steps else 0), self._batches

    @property
    def moment(self) -> Moment:
        return Moment(self._progress.completed_epochs, self.steps_taken, self._loops)

    def begin_epoch(self, epoch: int, epochs: int, steps: int | None, rate: float | None) -> None:
        self._epoch_axis = max(self._epoch_axis, epoch)
        self._step = 0
        self._progress = replace(
            self._progress, epoch=epoch, epochs=epochs, steps=steps, learning_rate=rate
        )

    def save(self) -> Any:
        self.outbox.flush()
        steps = self._step, self._batches, self._epoch_axis, self.steps_taken, self._loops
        return self._progress, steps, +self.outbox.counts

    def load(self, saved: Any) -> None:
        self.outbox.flush()
        self._progress, steps, counts = saved
        self._step, self._batches, self._epoch_axis, self.steps_taken, self._loops = steps
        self.outbox.counts = +counts

    def begin_loop(self) -> None:
        self._loops += 1
        self._clock = self._seconds_left = None

    def note_pause(self, paused: bool) -> None:
        """The time left is judged by the time spent training."""
        now = time.perf_counter()
        if paused:
            self._paused_at = now
        elif self._clock:
            since, done = self._clock
            self._clock = since + now - max(self._paused_at, since), done

    def end_batch(self, step: int, logs: Mapping[str, Any]) -> None:
        self._batches += step + 1 - self._step
        self._step = step + 1
        for name, value in logs.items():
            if isinstance(value, float):
                self.outbox.scalar("train", f"batch_{name}", self._batches, value)
        self._estimate()

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        for name, value in logs.items():
            if isinstance(value, float):
                folder = "validation" if name.startswith("val_") else "train"
                tag = f"epoch_{name.removeprefix('val_')}"
                self.outbox.scalar(folder, tag, self._epoch_axis, value)
        progress = self._progress
        self._progress = replace(
            progress, completed_epochs=progress.completed_epochs + 1, epoch=progress.epoch + 1
        )
        self._epoch_axis += 1
        self._step = self.steps_taken = 0
        self._estimate()

    def time_step(
        self, samples: int, own: int, fetch: float, call: float, wait: float | None
    ) -> None:
        """With no `wait`, the framework does not tell the network's time from the computing."""
        self._knows_network, wait = wait is not None, wait or 0.0
        if not self._samples:
            # The panel's advice needs each rank's speed soon, however late training begins.
            self._status_seconds = STATUS_SECONDS
        self._samples += samples
        self._own_samples += own
        self._input += fetch
        self._compute += max(call - wait, 0)
        self._network += wait

    def time_whole_step(self, samples: int, own: int, seconds: float) -> None:
        """Where the framework does not tell how a step's time divides."""
        self._has_split = False
        self.time_step(samples, own, 0, seconds, 0)

    def set_global_batch(self, rows: int | None) -> None:
        self._progress = replace(self._progress, global_batch=rows)

    def skip_time(self, seconds: float) -> None:
        """Leave a pause out of the estimate of the time left."""
        if self._clock:
            self._clock = (self._clock[0] + seconds, self._clock[1])

    def set_epochs(self, epochs: int) -> None:
        self._progress = replace(self._progress, epochs=epochs)

    def set_learning_rate(self, rate: float) -> None:
        self._progress = replace(self._progress, learning_rate=rate)

    def set_input_obstacle(self, obstacle: str | None) -> None:
        if obstacle != self._progress.input_obstacle:
            self._progress = replace(self._progress, input_obstacle=obstacle)

    def set_can_balance(self, *, can_balance: bool) -> None:
        self._progress = replace(self._progress, can_balance=can_balance)

    def advise(self, ranks: int, sync_every: int) -> None:
        total = self._compute + self._input + self._network
        if ranks > 1 and total > _ADVICE_SECONDS and self._network > total / 2:
            # Weights are averaged at each epoch's end anyway.
            longer = min(8 * sync_every, self._progress.steps or 8 * sync_every)
            rarer = f"`--sync-every {longer}`, " if longer > sync_every else ""
            balance = " If one worker is slower, try `--balance`." * self._progress.can_balance
            self.outbox.notice(
                f"{self._network / total:.0%} of the training time went on the network, or on "
                f"waiting for a slower rank. Try a larger batch, {rarer}`--compress fp16` or "
                f"fewer workers.{balance}"
            )
        obstacle = self._progress.input_obstacle
        if obstacle and total > _ADVICE_SECONDS and self._input > total / 2:
            self.outbox.notice(
                f"{self._input / total:.0%} of the training time went on the input, and a part "
                f"of it is not split between the workers: {obstacle}."
            )

    def publish(self) -> None:
        total = self._compute + self._input + self._network
        progress = replace(
            self._progress,
            step=self._step,
            seconds_left=self._seconds_left,
            samples_per_second=self._samples / total if total else None,
            split=TimeSplit(self._compute, self._input, self._network, self._knows_network)
            if total and self._has_split
            else None,
        )
        if progress != self._published:
            self._published = progress
            self.outbox.add(progress)

    def _estimate(self) -> None:
        progress, now = self._progress, time.perf_counter()
        done = progress.epoch + (self._step / progress.steps if progress.steps else 0)
        # The clock starts after the first step, which traces the graph.
        self._clock = self._clock or (now, done)
        since, done_then = self._clock
        if done > done_then and progress.epochs:
            self._seconds_left = max(progress.epochs - done, 0) * (now - since) / (done - done_then)

    def _poll(self) -> None:
        self.publish()
        if time.monotonic() - self._status_time > self._status_seconds:
            self._status_time = time.monotonic()
            # It slows down until the whole gang sends as many as two ranks would.
            longest = STATUS_SECONDS * max(1, self.outbox.ranks / 2)
            self._status_seconds = min(2 * self._status_seconds, longest)
            own_time = self._compute + self._input
            speed = self._own_samples / own_time if own_time else None
            memory = psutil.Process().memory_info().rss
            busy = own_time / (own_time + self._network) if own_time else 0.0
            status = RankStatus(
                self.outbox.rank, socket.gethostname(), self._devices, memory, speed, busy
            )
            self.outbox.add(status, from_any_rank=True)
