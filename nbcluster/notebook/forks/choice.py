"""Whose results come to the notebook: those of a cell's own run, or of one that the user picks."""

import threading
from collections.abc import Sequence
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.forks import lineage
from nbcluster.notebook.forks.holding import holding_of


class Choice:
    """While the cell waits, it ends with the picked run. Later, results arrive between cells."""

    def __init__(
        self, shell: InteractiveShell, run: RunTracker, runs: Sequence[RunTracker]
    ) -> None:
        self._shell, self.run = shell, run
        self._ancestors = lineage.ancestors(run, runs)
        self.holding = holding_of([*self._ancestors, run][0], run, shell.user_ns)
        self._lock = threading.RLock()
        self.cell_waits = True
        # The run whose results are to come, and the last whose results came.
        self.pending: RunTracker | None = run
        self.delivered: RunTracker | None = None
        self._overwrites = self._is_listening = False
        # Of the last pick: the names that later cells had rebound, and what went wrong.
        self.spared: list[str] = []
        self.problem = ""

    def family(self) -> list[RunTracker]:
        return [*self._ancestors, self.run, *lineage.descendants(self.run)]

    def pick(self, run: RunTracker, *, overwrite: bool = False) -> None:
        with self._lock:
            self.pending, self._overwrites = run, overwrite
            self.spared, self.problem = [], ""
            if not self.cell_waits and not self._is_listening:
                # So that a cell which is run just after the click has them.
                self._shell.events.register("pre_run_cell", self._before_cell)
                self._is_listening = True
        self.poll()

    def awaited(self) -> RunTracker:
        """For the cell. A pick that ends with no results gives way to its own run."""
        with self._lock:
            self._check_pick()
            return self.pending or self.run

    def end_cell(self, source: RunTracker | None) -> None:
        """The cell is about to take the results of `source`, or to end with none."""
        with self._lock:
            if self.cell_waits:
                self.cell_waits, self.delivered = False, source
                self.pending = None if source in (None, self.pending) else self.pending
        if source and source is not self.run and source.results is None:
            source.in_place = True

    def cancel(self) -> None:
        """Its panel has gone."""
        with self._lock:
            self.pending = None

    def poll(self) -> None:
        """From any thread. Results are opened in the main one, which has Keras's settings."""
        with self._lock:
            self._check_pick()
            if not self.cell_waits and self.pending and self.pending.state.ended:
                kernel: Any = self._shell.kernel  # type: ignore[attr-defined]
                kernel.io_loop.add_callback(self._deliver)

    def _check_pick(self) -> None:
        run = self.pending
        if not run or not run.state.ended or run.record.has_results:
            return
        if run is not self.run or not self.cell_waits:
            self.problem = f"{run.name} has ended with no results."
            self.pending = self.run if self.cell_waits else None

    def _before_cell(self, _info: object) -> None:
        self._deliver()
        with self._lock:
            if self.pending is None:
                self._shell.events.unregister("pre_run_cell", self._before_cell)
                self._is_listening = False

    def _deliver(self) -> None:
        with self._lock:
            self._check_pick()
            run, overwrites = self.pending, self._overwrites
        if run is None or not run.state.ended:
            return
        spared: list[str] = []
        try:
            run.in_place |= run.results is None
            spared = [] if overwrites else self.holding.rebound(run)
            lost = ", ".join(self.holding.merge(run, skip=spared))
            problem = lost and f"The notebook no longer has {lost} as {run.name} left it."
            self.delivered = run
        except Exception as error:
            # Unpickling can raise anything, and there is no cell to raise it in.
            problem = f"The results of {run.name} could not be opened: {error}"
        with self._lock:
            if self.pending is run:
                self.pending, self.spared, self.problem = None, spared, problem
