"""Work whose cell has returned: `%%cluster --background`."""

import asyncio

from nbcluster.notebook.follow.answers import was_raised
from nbcluster.notebook.follow.sweeping import Work
from nbcluster.notebook.follow.work import shows_widgets
from nbcluster.notebook.views.text import CellOutput
from nbcluster.protocol.events import Notice, Refused

POLL_SECONDS = 0.1


class Background:
    """Its results arrive between cells, and never overwrite a name rebound since it started."""

    def __init__(self, work: Work) -> None:
        self._work, self._shell = work, work.shell
        self._panel = work.panel(controls_work=True) if shows_widgets(work.shell) else None
        self._names_at_start = dict(work.shell.user_ns)
        self._ended = False
        # Said in the next cell: between cells, printed text would land in whichever ran last.
        self._notices: list[str] = []
        self._refusals: list[Refused] = []

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        if self._panel:
            self._panel.show()
            self._task = asyncio.ensure_future(self._keep_polling())
        else:
            work = self._work
            print(f"{work.name} runs in the background; {work.progress_is_in} shows its progress.")

    async def _keep_polling(self) -> None:
        while not self._ended:
            self._poll()
            await asyncio.sleep(POLL_SECONDS)

    def _before_cell(self, info: object) -> None:
        self._poll()
        refusals, notices, self._refusals, self._notices = self._refusals, self._notices, [], []
        reasons = [f"{self._work.name}: {each.reason}" for each in refusals if not was_raised(each)]
        for text in (*reasons, *notices):
            CellOutput(self._work.name).say(text)
        if self._ended:
            self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _poll(self) -> None:
        if self._ended:
            return
        events, self._ended = self._work.news(0)
        self._notices += [event.text for event in events if isinstance(event, Notice)]
        self._refusals += [event for event in events if isinstance(event, Refused)]
        if self._panel:
            self._panel.update(events)
        if self._ended:
            self._merge()
            if self._panel:
                self._panel.close()

    def _merge(self) -> None:
        namespace = self._shell.user_ns
        before, self._names_at_start = self._names_at_start, {}
        try:
            run = self._work.source(self._notices, has_panel=bool(self._panel))
            results = run.open()
        except Exception as error:
            # Unpickling can raise anything, and there is no cell to raise it in.
            self._notices.append(f"{self._work.name} failed: {error}")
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
