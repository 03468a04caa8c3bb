"""A run whose cell has returned: `%%cluster --background`."""

import asyncio

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.run import Run
from nbcluster.notebook.steering import unsaid_reasons
from nbcluster.notebook.text import CellOutput
from nbcluster.notebook.waiting import panel_for
from nbcluster.protocol.events import Ended, Notice, Refused

POLL_SECONDS = 0.1


class BackgroundCell:
    """Its results arrive between cells, and never overwrite a name rebound since it started."""

    def __init__(self, shell: InteractiveShell, run: Run) -> None:
        self._shell, self._run = shell, run
        self._output = CellOutput(run.name)
        self._panel = panel_for(shell, run, controls_work=True)
        self._names_at_start = dict(shell.user_ns)
        self._seen = 0
        self._ended = False
        # Said in the next cell: between cells, printed text would land in whichever ran last.
        self._news: list[str] = []
        self._refusals: list[Refused] = []

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        if self._panel:
            self._panel.show()
            self._task = asyncio.ensure_future(self._follow())
        else:
            print(f"{self._run.name} runs in the background; `%cluster status` shows its progress.")

    async def _follow(self) -> None:
        while not self._ended:
            self._poll()
            await asyncio.sleep(POLL_SECONDS)

    def _before_cell(self, info: object) -> None:
        self._poll()
        for text in unsaid_reasons(self._run, self._refusals):
            self._output.say(f"{self._run.name}: {text}")
        for text in self._news:
            self._output.say(text)
        self._news, self._refusals = [], []
        if self._ended:
            self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _poll(self) -> None:
        if self._ended:
            return
        events = self._run._events_from(self._seen)
        self._seen += len(events)
        self._news += [event.text for event in events if isinstance(event, Notice)]
        self._refusals += [event for event in events if isinstance(event, Refused)]
        if self._panel:
            self._panel.update(events)
        if events and isinstance(events[-1], Ended):
            self._ended = True
            self._merge()
            if self._panel:
                self._panel.close()

    def _merge(self) -> None:
        name, namespace = self._run.name, self._shell.user_ns
        before, self._names_at_start = self._names_at_start, {}
        try:
            results = self._run._open()
        except Exception as error:
            # Unpickling can raise anything, and there is no cell to raise it in.
            self._news.append(f"{name} failed: {error}")
            return
        absent = object()
        rebound = [
            key
            for key in (*results.values, *results.deleted)
            if namespace.get(key, absent) is not before.get(key, absent)
        ]
        results.merge(namespace, skip=rebound)
        if not self._panel:
            self._news.append(f"{name} has {self._run.state}; its results are in the notebook.")
        if lost := [key for key in rebound if namespace.get(key) is not results.values.get(key)]:
            self._news.append(
                f"{name} did not overwrite {', '.join(lost)}, rebound since it started. "
                "Its own values are in that run's result()."
            )
