"""Reports, controls and checkpoints for a loop that a library runs, which tells of each step."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch import parallel, rates
from nbcluster.trainer.backends.torch.batches import Share, sharing_of
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.positions import Position
from nbcluster.trainer.checkpoint.saved_loops import SavedLoop


@dataclass
class Training:
    """What a library's loop trains, and how."""

    model: Any
    # The same, inside DistributedDataParallel.
    wrapper: Any
    optimizers: list[Any]
    schedulers: list[Any]
    # Whatever else a checkpoint must hold, such as callbacks.
    others: list[Any]
    loaders: list[Any]
    # A rank's own, as the cell has it, and how many such batches make a step.
    batch_size: int | None
    accumulation: int
    first_epoch: int
    epochs: int
    # One long epoch, or a number of steps.
    by_steps: bool
    on_new_total: Callable[[int], None]
    # The library's own counters, as plain data.
    save: Callable[[], Any]
    load: Callable[[Any], None]
    why_total_is_fixed: str | None = None


def width_for(context: Context, batch_size: int | None) -> int:
    """How many of a rank's batches make a global batch. A loop that goes on from a checkpoint with
    another number of ranks keeps its global batch, and so its steps and its schedule."""
    saved, ranks = context.cell.checkpoints.own_state_of_next_loop(), context.gang.ranks
    if isinstance(saved, dict):
        if not saved["width"] or saved["batch_size"] != batch_size:
            return ranks
        context.kept_widths[batch_size] = int(saved["width"])
    if batch_size in context.kept_widths:
        return context.kept_widths[batch_size]
    # The cell may have computed a new batch size from the ranks, or may not.
    resumption = context.cell.order.resumption
    checkpoint = resumption.checkpoint if resumption else None
    if checkpoint and (before := len(checkpoint.snapshots[0].parts)) != ranks:
        context.cell.outbox.notice(
            f"A training loop that the checkpoint had not reached begins with {ranks} "
            f"rank{'s' * (ranks > 1)}, not {before}. Its global batch is its batch size times "
            f"{ranks}."
        )
    return ranks


def by_class(callbacks: Sequence[Any]) -> dict[str, list[Any]]:
    """So that a resumed cell with one more callback still finds each one's state."""
    found: dict[str, list[Any]] = {}
    for callback in callbacks:
        found.setdefault(type(callback).__name__, []).append(callback)
    return found


def containers_of(*owners: Any) -> list[dict[str, Any]]:
    """Attributes that a loop may change in place, such as a list of losses."""
    kinds = (list, dict, set, torch.nn.Module)
    own = {*vars(torch.nn.Module()), "_defaults"}
    return [
        {k: v for k, v in sorted(vars(owner).items()) if isinstance(v, kinds) and k not in own}
        for owner in owners
    ]


class Steering:
    def __init__(self, context: Context, training: Training, exits: contextlib.ExitStack) -> None:
        self._context, self._training = context, training
        self._cell = cell = context.cell
        self.position = Position(context, training.loaders)
        self.loop = loop = rates.scheduled_loop(
            training.epochs, training.optimizers, training.schedulers, cell.outbox.notice
        )
        loop.begun, loop.on_new_total = training.first_epoch, training.on_new_total
        loop.why_total_is_fixed = training.why_total_is_fixed
        # Into the epoch, and the sum of their losses.
        self.steps, self._losses = 0, list[float]([0, 0])
        self._evaluated: dict[str, float] = {}
        self._rows, self._clock = [0, 0], time.perf_counter()
        self._has_control = False
        sharing = sharing_of(training.loaders[0]) if training.loaders else None
        self._width = sharing and sharing.width
        size = (training.batch_size or 0) * (self._width or context.gang.ranks)
        self._global_batch = size * training.accumulation or None

        cell.reporter.begin_loop()
        exits.callback(setattr, context.gang, "after_epoch", context.gang.after_epoch)
        context.gang.after_epoch = lambda: parallel.sort_buckets([training.wrapper])
        trained = [training.model, training.wrapper, training.optimizers, training.schedulers]
        state = [*trained, self.position.parts(), training.others]
        self._saved = saved = cell.checkpoints.begin(loop, state, training.model)
        exits.enter_context(cell.controls.within(loop))
        if saved:
            saved.describe = self._describe
        # Set while the loop has yet to reach a checkpoint that lies within an epoch.
        self.resumes_within: SavedLoop | None = None

    @property
    def is_stopped(self) -> bool:
        return self._cell.controls.stopped

    @property
    def goes_on(self) -> bool:
        """Between two epochs."""
        loop = self.loop
        has_more = loop.begun < loop.epochs and not loop.is_over and not self.is_stopped
        return has_more or self.resumes_within is not None

    def begin(self) -> None:
        if (saved := self._saved) and saved.resumes_at:
            self._check(saved)
            self._restore(saved)
            if saved.resumes_at.steps_done:
                self.resumes_within = saved
                return
            saved.resume()
        self._cell.controls.exchange()

    def begin_epoch(self, steps: int | None, loaders: list[Any], steps_done: int = 0) -> None:
        self.position = Position(self._context, loaders, steps_done * self._training.accumulation)
        loop, reporter = self.loop, self._cell.reporter
        if self.resumes_within:
            self.position.expect(self.resumes_within.own_state["position"])
        else:
            loop.begun += 1
            self.steps, self._losses, self._evaluated = steps_done, [0, 0], {}
        reporter.begin_epoch(loop.begun - 1, loop.epochs, steps, loop.learning_rate())
        reporter.set_global_batch(self._global_batch)
        self._clock = time.perf_counter()

    def wind(self, batches: Iterator[Any], unwrap: Any = None) -> None:
        """To the checkpoint within this epoch."""
        saved, self.resumes_within = self.resumes_within, None
        assert saved
        is_same = self.position.wind(batches, saved.own_state["position"], unwrap)
        is_comparable = saved.earlier_ranks == self._context.gang.ranks
        if self._context.gang.any("the checkpoint", [is_comparable and not is_same])[0]:
            self._cell.outbox.notice(
                "The loader did not give the same batch as before the checkpoint, so the result "
                "will differ from an undisturbed run's. Its data, order or random draws differ."
            )
        # Again, since the callbacks have begun the epoch anew, and the loader has drawn numbers.
        self._restore(saved)
        saved.resume()
        self._cell.controls.exchange()
        self._clock = time.perf_counter()

    def count_batch(self, share: Share | None) -> None:
        own = self._training.batch_size or 0
        self._rows[0] += share.total if share else own * self._context.gang.ranks
        self._rows[1] += share.rows if share else own

    def agree(self, purpose: str, flags: Sequence[bool]) -> list[bool]:
        """Each is set if any rank has set it. All ranks also learn here of rank 0's controls."""
        controls = self._cell.controls
        is_due = controls.is_pending or controls.wants_to_save(self.loop)
        has_control, *agreed = self._context.gang.any(purpose, [is_due, *flags])
        self._has_control |= has_control
        return agreed

    def report_step(self, logs: Mapping[str, float]) -> None:
        reporter, now = self._cell.reporter, time.perf_counter()
        if "loss" in logs:
            self._losses = [self._losses[0] + logs["loss"], self._losses[1] + 1]
        if (rate := self.loop.learning_rate()) is not None:
            reporter.set_learning_rate(rate)
        reporter.time_whole_step(self._rows[0], self._rows[1], now - self._clock)
        reporter.steps_taken += 1
        reporter.end_batch(self.steps, logs)
        self.steps, self._rows = self.steps + 1, [0, 0]

    def report(self, folder: str, logs: Mapping[str, float]) -> None:
        """At the latest step."""
        for name, value in logs.items():
            self._cell.outbox.scalar(
                folder, f"batch_{name}", self._cell.reporter.position[1], value
            )

    def report_evaluation(self, logs: Mapping[str, float], *, within_epoch: bool) -> None:
        self._evaluated |= {f"val_{name}": value for name, value in logs.items()}
        if within_epoch:
            self.report("validation", logs)

    def between_steps(self, *, is_last: bool = False) -> None:
        """`is_last` if training ends here, though the epoch does not."""
        controls = self._cell.controls
        pauses = self._training.by_steps and not is_last and controls.pause_if_stepping()
        if self._has_control or is_last or pauses or controls.has_change_due:
            self._has_control = False
            controls.exchange(self.loop, at_epoch_end=is_last)
        self._clock = time.perf_counter()

    def end_epoch(self, logs: Mapping[str, float], *, is_whole: bool) -> None:
        """One that was cut short is saved as of its last step, from where it can be continued."""
        self._require_equal_rates()
        total, count = self._losses
        loss = {"loss": total / count} if count else {}
        self._cell.reporter.end_epoch({**loss, **logs, **self._evaluated})
        self.steps, self._has_control = 0, False
        if is_whole and not self.loop.is_over:
            self._cell.controls.end_epoch(self.loop)
        else:
            self._cell.controls.exchange(self.loop if is_whole else None, at_epoch_end=True)

    def _require_equal_rates(self) -> None:
        groups = (group for each in self._training.optimizers for group in each.param_groups)
        own = repr([float(group.get("lr") or 0) for group in groups]).encode()
        if not self._context.gang.agrees("the learning rates", xxhash.xxh32_intdigest(own)):
            raise ClusterError(
                "The ranks' learning rates have come to differ, and so would their weights. A "
                "scheduler was given each rank's own loss: average it over the ranks first."
            )

    def _describe(self) -> tuple[int, dict[str, Any]]:
        return self.steps, {
            "library": self._training.save(),
            "position": self.position.describe() if self.steps else None,
            "epoch": (self.steps, self._losses, self._evaluated, self.loop.is_over),
            "width": self._width,
            "batch_size": self._training.batch_size,
            "global_batch": self._global_batch,
            "accumulation": self._training.accumulation,
            "data": self._data(),
        }

    def _data(self) -> list[tuple[int | None, int | None]]:
        """Each data set's length, and a hash of its first row if that is a table's."""
        found = []
        for loader in self._training.loaders:
            dataset = getattr(loader, "dataset", None)
            length = len(dataset) if hasattr(dataset, "__len__") else None  # type: ignore[arg-type]
            is_table = length and hasattr(dataset, "_indices") and hasattr(dataset, "with_format")
            row = dataset._data.fast_slice(_first_index(dataset), 1) if is_table else None  # type: ignore[union-attr]
            found.append((length, row and xxhash.xxh3_64_intdigest(repr(row.to_pydict()).encode())))
        return found

    def _check(self, saved: SavedLoop) -> None:
        own = saved.own_state
        if not isinstance(own, dict):
            raise saved.refusal("it has another kind of training loop")
        for name, before, now in (
            ("global batch", own["global_batch"], self._global_batch),
            ("number of accumulated batches", own["accumulation"], self._training.accumulation),
        ):
            if before != now:
                raise saved.refusal(f"its {name} is {now}, where it was {before}")
        for (rows_before, first_before), (rows, first) in zip(
            own["data"], self._data(), strict=False
        ):
            if rows != rows_before:
                raise saved.refusal(f"its data has {rows} rows, where it had {rows_before}")
            if first != first_before:
                raise saved.refusal("its data begins with another row")
        if self._width and self._width != (ranks := self._context.gang.ranks):
            self._cell.outbox.notice(
                f"Training goes on with {ranks} rank{'s' * (ranks > 1)} and the same global batch "
                f"as before, so each has {self._width / ranks:.2g} times the batch size."
            )

    def _restore(self, saved: SavedLoop) -> None:
        if not saved.restore():
            raise saved.refusal("its models or optimizers have other variables")
        own = saved.own_state
        self.steps, self._losses, evaluated, self.loop.is_over = own["epoch"]
        self._evaluated = dict(evaluated)
        self._training.load(own["library"])


def _first_index(table: Any) -> int:
    return 0 if table._indices is None else int(table._indices.column(0)[0].as_py())
