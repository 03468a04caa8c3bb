"""The thread that keeps a sweep's trials going."""

import contextlib
import threading
import time
import warnings
from typing import Any

from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.driver import Driver
from nbcluster.client.sweep.trial import TrialState
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError, ClusterWarning

POLL_SECONDS = 0.05


class SweepTracker:
    """Only its thread holds the `Driver`, so that the inputs are freed as the sweep ends."""

    def __init__(
        self,
        session: Session,
        definition: Definition,
        namespace: dict[str, Any],
        *,
        in_place: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        driver = Driver(session, definition, namespace, in_place)
        self.standings, self._warned, self._killed = driver.standings, in_place, False
        # Here, so that the caller gets any refusal, and the inputs are sent before it goes on.
        driver.launch(driver.standings.trials[0], on_progress)
        name = f"nbcluster {driver.standings.name}"
        threading.Thread(target=self._drive, args=(driver,), name=name, daemon=True).start()

    def best(self, timeout: float | None = None) -> TrialState:
        if not self.standings.ended.wait(timeout):
            name = self.standings.name
            raise TimeoutError(f"The sweep {name} is still running after {timeout} s.")
        if not self._warned:
            self._warned = True
            for text in self.standings.notices:
                warnings.warn(text, ClusterWarning, stacklevel=3)
        if self._killed:
            raise ClusterError("The sweep was killed. `sweep.table()` shows how far it came.")
        if self.standings.best is None:
            raise self.standings.why_no_best()
        return self.standings.best

    def kill(self) -> None:
        """End the trainers at once. Nothing comes to the notebook."""
        self._killed = True
        self.standings.halt()
        # Chosen first, since the cell abandons them if the scheduler is slow to answer.
        for run in [t.run for t in self.standings.begun() if not t.run.state.ended]:
            with contextlib.suppress(ClusterError):
                run.kill()

    def _drive(self, driver: Driver) -> None:
        try:
            while driver.advance():
                time.sleep(POLL_SECONDS)
            if not self._killed:
                driver.conclude()
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            self.standings.say(f"The sweep could not go on: {error!r}")
            self.kill()
        finally:
            self.standings.ended.set()
