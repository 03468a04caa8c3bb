"""Work whose cell has returned: `%%cluster --background`."""

import asyncio
import threading
import time
from collections import defaultdict
from shlex import quote

from nbcluster.notebook.follow.answers import was_raised
from nbcluster.notebook.follow.sweeping import Work
from nbcluster.notebook.follow.work import shows_widgets
from nbcluster.notebook.shell import in_thread
from nbcluster.notebook.views.text import CellOutput
from nbcluster.protocol.events import Notice, Refused

POLL_SECONDS = 0.1

# Those whose results are still to come, in the order of their cells.
_pending: list["Background"] = []


class Background:
    """Its results arrive between cells, and never overwrite what a later cell has assigned."""

    def __init__(self, work: Work) -> None:
        self._work, self._shell = work, work.shell
        self._panel = work.panel() if shows_widgets(work.shell) else None
        self._names_at_start = dict(work.shell.user_ns)
        # Names that later background cells have already assigned, each with that cell's run.
        self._taken: dict[str, str] = {}
        self._ended = self._delivered = False
        # A thread keeps the panel moving while other cells compute.
        self._reading = threading.Lock()
        # Said in the next cell: between cells, printed text would land in whichever ran last.
        self._notices: list[str] = []
        self._refusals: list[Refused] = []

    def start(self) -> None:
        if self._work.prompter:
            self._work.prompter.refuse_without_front_end()
        _pending.append(self)
        self._shell.events.register("pre_run_cell", self._before_cell)
        if self._panel:
            self._panel.show()
            self._task = asyncio.ensure_future(self._keep_polling())
            in_thread(self._keep_reading)
        else:
            work = self._work
            print(f"{work.name} runs in the background; {work.progress_is_in} shows its progress.")

    async def _keep_polling(self) -> None:
        while not self._delivered:
            self._poll()
            await asyncio.sleep(POLL_SECONDS)

    def _keep_reading(self) -> None:
        while not self._ended:
            self._read()
            time.sleep(POLL_SECONDS)

    def _before_cell(self, info: object) -> None:
        self._poll()
        with self._reading:
            refusals, notices, self._refusals, self._notices = self._refusals, self._notices, [], []
        reasons = [f"{self._work.name}: {each.reason}" for each in refusals if not was_raised(each)]
        if self._work.prompter and self._work.prompter.is_waiting:
            name = self._work.name
            notices.append(f"{name} waits at a prompt. `%cluster attach {quote(name)}` has it.")
        for text in (*reasons, *notices):
            CellOutput(self._work.name).say(text)
        if self._delivered:
            self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _poll(self) -> None:
        self._read()
        if self._ended and not self._delivered:
            self._delivered = True
            self._merge()
            _pending.remove(self)
            if self._panel:
                self._panel.close()

    def _read(self) -> None:
        with self._reading:
            if self._ended:
                return
            events, has_ended = self._work.news(0)
            self._notices += [event.text for event in events if isinstance(event, Notice)]
            self._refusals += [event for event in events if isinstance(event, Refused)]
            if self._panel:
                self._panel.update(events)
            self._ended = has_ended

    def _merge(self) -> None:
        namespace = self._shell.user_ns
        before, self._names_at_start = self._names_at_start, {}
        try:
            run = self._work.source(self._notices, has_panel=bool(self._panel))
            results = run.open()
        except Exception as error:
            # Unpickling can raise anything, and there is no cell to raise it in.
            what = "is detached" if self._work.is_detached() else "failed"
            self._notices.append(f"{self._work.name} {what}: {error}")
            return
        absent, names = object(), [*results.values, *results.deleted]
        rebound = [
            key
            for key in names
            if key in self._taken or namespace.get(key, absent) is not before.get(key, absent)
        ]
        self._work.merge(run, rebound)
        self._tell_the_others(set(names) - set(rebound))
        if not self._panel:
            self._notices.append(f"{run.name} has {run.state}; its results are in the notebook.")
        lost: defaultdict[str, list[str]] = defaultdict(list)
        for key in rebound:
            if namespace.get(key) is not results.values.get(key):
                later = self._taken.get(key)
                why = f"which the later {later} has set" if later else "rebound since it started"
                lost[why].append(key)
        self._notices += [
            f"{run.name} did not overwrite {', '.join(keys)}, {why}. "
            "Its own values are in that run's result()."
            for why, keys in lost.items()
        ]

    def _tell_the_others(self, merged: set[str]) -> None:
        """As among plain cells, the later cell's value stays, whichever run ends first."""
        place = _pending.index(self)
        for earlier in _pending[:place]:
            earlier.note_later_run(self._work.name, merged)
        for later in _pending[place + 1 :]:
            later.note_earlier_run(merged)

    def note_later_run(self, run: str, merged: set[str]) -> None:
        self._taken |= dict.fromkeys(merged, run)

    def note_earlier_run(self, merged: set[str]) -> None:
        namespace = self._shell.user_ns
        for key in merged:
            self._names_at_start.pop(key, None)
        self._names_at_start |= {key: namespace[key] for key in merged & namespace.keys()}
