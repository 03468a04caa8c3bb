"""A debugger in a failed cell's frames, from the cell's end until the worker releases them."""

import signal
import threading
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from queue import SimpleQueue
from traceback import walk_tb
from typing import Any

from nbcluster.protocol.debugging import Examine, Examined, Prompt, PromptKind, Release
from nbcluster.trainer.core import debugger, tracebacks
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.debugger import Debugger, Left, Transcript


def has_users_frames(error: BaseException) -> bool:
    frames = walk_tb(error.__traceback__)
    return any(tracebacks.is_the_users(frame.f_code.co_filename) for frame, _ in frames)


class PostMortem:
    skips_breakpoints = True

    def __init__(
        self, channel: Channel, run: str, error: BaseException, tally: Callable[[], int | None]
    ) -> None:
        self._channel, self.run, self._error = channel, run, error
        self._tally, self._tally_then = tally, tally()
        self._orders: SimpleQueue[Examine | Release] = SimpleQueue()
        # The order that has ended a debugger.
        self._next: Examine | Release | None = None
        self._output = Transcript()
        self._is_busy = False

    def tell(self, order: Examine | Release) -> None:
        """From the channel's thread."""
        if isinstance(order, Examine) and order.action == "interrupt":
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            self._orders.put(order)

    def serve(self) -> None:
        previous = signal.signal(signal.SIGINT, self._interrupt)
        try:
            while isinstance(order := self._next or self._orders.get(), Examine):
                self._next = None
                if order.action == "open":
                    self._debug()
                if self._next is None:
                    self._report(None)
        finally:
            signal.signal(signal.SIGINT, previous)

    def read(self, kind: PromptKind, text: str, asker: Debugger | None) -> str:
        if asker is None:
            raise EOFError("Its cell has ended.")
        self._is_busy = False
        if self._next is None:
            self._report(Prompt(kind, text))
            order = self._orders.get()
            if isinstance(order, Examine) and order.action == "command":
                self._is_busy = True
                return order.command
            self._next = order
        raise Left

    def _debug(self) -> None:
        output = self._output
        output.take()
        with (
            debugger.answered_by(self),
            redirect_stdout(output),
            redirect_stderr(output),
            suppress(KeyboardInterrupt),
        ):
            session: Any = Debugger()
            try:
                session.reset()
                # With the exception itself, its causes can be visited too.
                takes_errors = hasattr(session, "do_exceptions")
                session.interaction(
                    None, self._error if takes_errors else self._error.__traceback__
                )
            except Exception as error:
                print(f"The debugger has failed: {error!r}")
            finally:
                self._is_busy = False

    def _report(self, prompt: Prompt | None) -> None:
        has_diverged = self._tally() != self._tally_then
        output = self._output.take()
        self._channel.send(Examined(self.run, output, prompt, has_diverged=has_diverged))

    def _interrupt(self, *_: object) -> None:
        if self._is_busy:
            raise KeyboardInterrupt
