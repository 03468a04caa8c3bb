"""A running cell's prompts. Every rank asks, and the scheduler decides which the user sees."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from nbcluster.protocol.debugging import Asking, Prompt, PromptKind, Reply
from nbcluster.trainer.core import debugger, stacks
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.debugger import Debugger, Left
from nbcluster.trainer.core.reporting import Reporter

_ENDED = Reply("unanswered", "Its cell has ended.", is_final=True)


class Prompts:
    def __init__(
        self,
        channel: Channel,
        run: str,
        reporter: Reporter,
        tally: Callable[[], int | None],
        folder: Path,
    ) -> None:
        self._channel, self._run, self._reporter = channel, run, reporter
        self._tally, self._folder = tally, folder
        self.replies: SimpleQueue[Reply] = SimpleQueue()
        self.skips_breakpoints = self._has_ended = False
        # Held by the thread that is at a prompt.
        self._asking = threading.Lock()
        self._calls: Counter[str] = Counter()
        # Each debugger's call, and its prompts so far.
        self._debuggers: dict[Debugger, tuple[str, int]] = {}

    @property
    def is_asking(self) -> bool:
        return self._asking.locked()

    @contextmanager
    def open(self) -> Iterator[None]:
        try:
            with debugger.answered_by(self):
                yield
        finally:
            for each in self._debuggers:
                each.let_go()
            self._debuggers.clear()
            # For a thread that outlives the cell.
            self._has_ended = True
            self.replies.put(_ENDED)

    def read(self, kind: PromptKind, text: str, asker: Debugger | None) -> str:
        with self._asking:
            reply = _ENDED if self._has_ended else self._await_reply(kind, text, asker)
        self.skips_breakpoints |= reply.is_final
        if reply.kind == "line":
            return reply.text
        if asker and reply.kind != "eof":
            raise Left
        if reply.kind == "stopped":
            raise KeyboardInterrupt("The run was stopped while it waited for an answer.")
        raise EOFError(f"The prompt got no answer. {reply.text}".strip())

    def _await_reply(self, kind: PromptKind, text: str, asker: Debugger | None) -> Reply:
        outbox, began = self._reporter.outbox, time.perf_counter()
        place = stacks.place_of(sys._getframe(), self._folder)
        # In a thread of its own, since this one may be tracing a graph.
        with ThreadPoolExecutor(1) as thread:
            count = thread.submit(self._tally).result() or 0
        if asker:
            call, turn = self._debuggers.get(asker) or (self._new_call(f"debugger {place}"), 0)
            self._debuggers[asker] = call, turn + 1
            output = asker.transcript.take()
            prompt = Prompt(kind, text, output if outbox.rank else "")
            frame = asker.stack[-1][0] if asker.stack else None
            line = f"{place} {frame.f_code.co_name}:{frame.f_lineno}" if frame else place
            asking = Asking(self._run, prompt, call, count, turn, line)
        else:
            asking = Asking(self._run, Prompt(kind, text), self._new_call(f"{kind} {place}"), count)
        outbox.flush()
        self._channel.send(asking)
        reply = self.replies.get()
        self._reporter.skip_time(time.perf_counter() - began)
        return reply

    def _new_call(self, place: str) -> str:
        """With the step, since a recovery skips the calls of earlier epochs. Another thread keeps
        no pace with the steps."""
        if threading.current_thread() is threading.main_thread():
            place += f" {self._reporter.position}"
        self._calls[place] += 1
        return f"{place} {self._calls[place]}"
