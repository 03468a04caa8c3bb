"""What a cell shows as text: its own output, throttled, and progress when there is no panel."""

import math
import shlex
import sys
import time
from collections.abc import Sequence

from dask.utils import format_bytes, format_time
from IPython.display import clear_output, publish_display_data

from nbcluster import settings
from nbcluster.client.run.record import RunRecord, Series
from nbcluster.protocol import events
from nbcluster.protocol.events import Event, State

REDRAW_SECONDS = 0.5
# Jupyter drops output past 1,000 messages a second, and each switch of stream is a message.
_MESSAGES_A_SECOND = 200
_BURST_SECONDS = 3


class CellOutput:
    """Rank 0's output, within a budget that refills. What it skips is still in the logs."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._rate = settings.size("output.rate")
        self._seconds = float(_BURST_SECONDS)
        self._refilled = time.monotonic()
        self._skipped = 0
        self._tail = ""
        self._status = ""
        self._mid_line = False

    def show(self, event: Event) -> None:
        match event:
            case events.Output(0, stream, text):
                self._print(stream, text)
            case events.Notice(text):
                self.say(text)
            case events.Display(data, metadata, display_id, update):
                self.set_status("")
                transient = {"display_id": display_id} if display_id else None
                publish_display_data(data, metadata, transient=transient, update=update)
            case events.ClearOutput(wait):
                clear_output(wait)

    def say(self, text: str) -> None:
        self.set_status("")
        self._end_line()
        print(f"nbcluster: {text}", file=sys.stderr, flush=True)

    def set_status(self, line: str) -> None:
        """Draw a line that the next one replaces. It waits while the cell's own line is open."""
        if line != self._status and not self._mid_line:
            sys.stdout.write("\r" + line.ljust(len(self._status)) + ("" if line else "\r"))
            sys.stdout.flush()
            self._status = line

    def before_prompt(self, text: str) -> None:
        """All that leads up to a prompt must be above it."""
        self._report_skipped()
        self.set_status("")
        if text:
            self._write("stdout", text)
        # The answer ends the line, and the user's time has refilled the budget.
        self._mid_line = False

    def keep_status(self, line: str) -> None:
        self._end_line()
        self.set_status(line)
        self._status = ""
        print(flush=True)

    def close(self) -> None:
        self._report_skipped()
        self.set_status("")

    def _end_line(self) -> None:
        if self._mid_line:
            self._write("stdout", "\n")

    def _print(self, stream: str, text: str) -> None:
        now = time.monotonic()
        self._seconds = min(self._seconds + now - self._refilled, _BURST_SECONDS)
        self._refilled = now
        if self._skipped and self._seconds >= 1:
            self._report_skipped()
        room = 0 if self._skipped else max(0, int(self._seconds * self._rate))
        shown = text if len(text) <= room else text[: text.rfind("\n", 0, room) + 1]
        if shown:
            self._seconds -= max(len(shown) / self._rate, 1 / _MESSAGES_A_SECOND)
            self._write(stream, shown)
        self._skipped += len(text) - len(shown)
        self._tail = (self._tail + text[len(shown) :][-2000:])[-2000:]

    def _report_skipped(self) -> None:
        """Skipped text ends with its last lines, which are often the ones that matter."""
        tail = self._tail if len(self._tail) == self._skipped else self._tail.partition("\n")[2]
        if left_out := self._skipped - len(tail):
            self.say(f"{left_out:,} characters left out; `%cluster logs {self._run}` has them.")
        if tail:
            self._write("stdout", tail)
        self._skipped, self._tail = 0, ""

    def _write(self, stream: str, text: str) -> None:
        self.set_status("")
        target = sys.stderr if stream == "stderr" else sys.stdout
        target.write(text)
        target.flush()
        self._mid_line = not text.endswith("\n")


class TextProgress:
    """Takes the panel's place."""

    def __init__(self, name: str, output: CellOutput) -> None:
        self._record = RunRecord(name)
        self._output = output
        self._drawn = time.monotonic()

    def show(self) -> None:
        """Nothing is drawn until there is something to wait for."""

    def update(self, new: Sequence[Event]) -> None:
        for event in new:
            self._record.apply(event)
            if isinstance(event, events.Refused):
                self._output.say(event.reason)
        if time.monotonic() - self._drawn > REDRAW_SECONDS and not self._record.state.ended:
            self._drawn = time.monotonic()
            self._output.set_status(self._line())

    def close(self) -> None:
        if self._record.progress.epochs:
            self._output.keep_status(self._line())
        losses = self._record.series.get("train/epoch_loss", Series()).values
        if losses and math.isfinite(losses[0]) and not math.isfinite(losses[-1]):
            fork = f"%cluster fork {shlex.quote(self._record.name)} epoch=N learning_rate=X"
            self._output.keep_status(f"The loss has diverged. `{fork}` goes back to an epoch.")

    def _line(self) -> str:
        record, progress = self._record, self._record.progress
        parts = [f"{record.name} {record.shown_state}"]
        if record.state is State.QUEUED and record.queued:
            parts.append(f"place {record.queued.place} of {record.queued.waiting} in line")
        if progress.epochs:
            parts.append(f"epoch {progress.epoch}/{progress.epochs}")
        if progress.step and progress.steps:
            parts.append(f"step {progress.step}/{progress.steps}")
        if progress.global_batch:
            parts.append(f"global batch {progress.global_batch:,}")
        for label, key in (("loss", "train/batch_loss"), ("val_loss", "validation/epoch_loss")):
            if key in record.series and record.series[key].values:
                parts.append(f"{label} {record.series[key].values[-1]:.4g}")
        if progress.samples_per_second and record.state is not State.RECOVERING:
            parts.append(f"{progress.samples_per_second:,.0f} samples/s")
        if progress.seconds_left and record.state is State.RUNNING:
            parts.append(f"{format_time(progress.seconds_left)} left")
        if record.state.ended and (split := progress.split):
            total = split.compute + split.input + split.network
            shares = (
                f"{name} {getattr(split, name) / total:.0%}" for name in split.__struct_fields__
            )
            parts.append(f"({', '.join(shares)})")
        return ", ".join(parts).replace(", (", " (")


class UploadProgress:
    """A bar, once sending has gone on for long enough to wonder about."""

    _WIDTH = 20

    def __init__(self) -> None:
        self._output = CellOutput("")
        self._drawn: float | None = None
        self._line = ""

    def __call__(self, sent: int, total: int, what: str = "Sending") -> None:
        if what == "Sending" and self._line and not self._line.startswith("Sending ["):
            # The packages have gone, and the cell's own inputs follow.
            self.close()
            self._drawn, self._line = None, ""
        self._drawn = self._drawn or time.monotonic()
        is_due = time.monotonic() - self._drawn > REDRAW_SECONDS
        if total and (is_due or (self._line and sent == total)):
            self._drawn = time.monotonic()
            bar = ("#" * (self._WIDTH * sent // total)).ljust(self._WIDTH, "-")
            self._line = f"{what} [{bar}] {format_bytes(sent)} of {format_bytes(total)}"
            self._output.set_status(self._line)

    def close(self) -> None:
        if self._line:
            self._output.keep_status(self._line)
