"""Telling the scheduler where a rank waits, so that it can see a deadlock or a straggler."""

import contextlib
import sys
import threading
import time
import traceback

from nbcluster.protocol.orders import Execute, Waiting
from nbcluster.trainer.backend import Gang
from nbcluster.trainer.core import pacing, tracebacks
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.prompts import Prompts
from nbcluster.trainer.core.workspace import Workspace

# How long a rank stays at one collective before it tells the scheduler which.
STALL_SECONDS = 1.0
# Of a core. Our own threads use less.
_BUSY = 0.1


class StallWatch:
    def __init__(
        self,
        channel: Channel,
        gang: Gang,
        order: Execute,
        workspace: Workspace,
        prompts: Prompts,
    ) -> None:
        self._channel, self._gang, self._run = channel, gang, order.spec.id
        self._folder, self._limit = workspace.folder, order.spec.limits.stall_seconds
        self._seen = gang.last_collective()
        self._reported = (self._seen, False)
        self._looked, self._used = time.monotonic(), time.process_time()
        self._idle_rounds, self._prompts = 0, prompts
        # Where steps are long, every rank stays at a collective in every step.
        self._pace = pacing.shared(STALL_SECONDS if order.rank else 0, len(order.peers))

    def __call__(self) -> None:
        elapsed = time.monotonic() - self._looked
        if elapsed < STALL_SECONDS:
            return
        before, self._seen = self._seen, self._gang.last_collective()
        is_idle = self._seen == before and time.process_time() - self._used < _BUSY * elapsed
        self._looked, self._used = time.monotonic(), time.process_time()
        self._idle_rounds = self._idle_rounds + 1 if is_idle and not self._prompts.is_asking else 0
        state = (self._seen, self._idle_rounds * STALL_SECONDS >= self._limit)
        # One that was idle also says when it has moved on.
        is_news = (self._seen == before or self._reported[1]) and state != self._reported
        if is_news and (state[1] != self._reported[1] or self._pace.take()):
            self._reported = state
            frames = traceback.extract_stack(
                sys._current_frames()[threading.main_thread().ident or 0]
            )
            where = tracebacks.format_frames(frames, self._folder, with_library=False)
            with contextlib.suppress(OSError):
                self._channel.send(Waiting(self._run, *self._seen, where, is_idle=state[1]))
