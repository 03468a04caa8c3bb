"""Work whose cell has returned: `%%cluster --background`."""

import asyncio
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.follow.answers import unsaid_reasons
from nbcluster.notebook.follow.waiting import View, panel_for
from nbcluster.notebook.views.text import CellOutput
from nbcluster.protocol.events import Ended, Notice, Refused

if TYPE_CHECKING:
    from nbcluster.notebook.panel import Panel

POLL_SECONDS = 0.1


class Background(ABC):
    """Its results arrive between cells, and never overwrite a name rebound since it started."""

    _panel: View | None
    _progress_is_in = "`%cluster status`"

    def __init__(self, shell: InteractiveShell, name: str) -> None:
        self._shell, self._name = shell, name
        self._output = CellOutput(name)
        self._names_at_start = dict(shell.user_ns)
        self._ended = False
        # Said in the next cell: between cells, printed text would land in whichever ran last.
        self._notices: list[str] = []

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        if self._panel:
            self._panel.show()
            self._task = asyncio.ensure_future(self._keep_polling())
        else:
            print(
                f"{self._name} runs in the background; {self._progress_is_in} shows its progress."
            )

    @abstractmethod
    def _follow(self) -> bool:
        """Take in what is new, and return whether the work has ended."""

    @abstractmethod
    def _source(self) -> RunTracker:
        """The run whose results come to the notebook."""

    async def _keep_polling(self) -> None:
        while not self._ended:
            self._poll()
            await asyncio.sleep(POLL_SECONDS)

    def _before_cell(self, info: object) -> None:
        self._poll()
        self._say_notices()
        if self._ended:
            self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _say_notices(self) -> None:
        notices, self._notices = self._notices, []
        for text in notices:
            self._output.say(text)

    def _poll(self) -> None:
        if not self._ended and self._follow():
            self._ended = True
            self._merge()
            if self._panel:
                self._panel.close()

    def _merge(self) -> None:
        namespace = self._shell.user_ns
        before, self._names_at_start = self._names_at_start, {}
        try:
            results = (run := self._source()).open()
        except Exception as error:
            # Unpickling can raise anything, and there is no cell to raise it in.
            self._notices.append(f"{self._name} failed: {error}")
            return
        absent = object()
        rebound = [
            key
            for key in (*results.values, *results.deleted)
            if namespace.get(key, absent) is not before.get(key, absent)
        ]
        results.merge(namespace, skip=rebound)
        if not self._panel:
            self._notices.append(f"{run.name} has {run.state}; its results are in the notebook.")
        if lost := [key for key in rebound if namespace.get(key) is not results.values.get(key)]:
            self._notices.append(
                f"{run.name} did not overwrite {', '.join(lost)}, rebound since it started. "
                "Its own values are in that run's result()."
            )


class BackgroundCell(Background):
    """One run in the background."""

    _panel: "Panel | None"

    def __init__(self, shell: InteractiveShell, run: RunTracker) -> None:
        super().__init__(shell, run.name)
        self._run = run
        self._panel = panel_for(shell, run, controls_work=True)
        self._seen = 0
        self._refusals: list[Refused] = []

    def _follow(self) -> bool:
        events = self._run.events_from(self._seen)
        self._seen += len(events)
        self._notices += [event.text for event in events if isinstance(event, Notice)]
        self._refusals += [event for event in events if isinstance(event, Refused)]
        if self._panel:
            self._panel.update(events)
        return bool(events) and isinstance(events[-1], Ended)

    def _source(self) -> RunTracker:
        return self._run

    def _say_notices(self) -> None:
        refusals, self._refusals = self._refusals, []
        for text in unsaid_reasons(self._run, refusals):
            self._output.say(f"{self._name}: {text}")
        super()._say_notices()
