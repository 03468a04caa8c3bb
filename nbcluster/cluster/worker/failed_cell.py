"""A failed cell's frames, which its trainer keeps for a while. The worker is free meanwhile."""

import asyncio
import contextlib
from collections.abc import Callable

from nbcluster.protocol.debugging import Examine, Examined, Release

# For a command's result. The notebook then asks again.
_POLL_SECONDS = 2


class FailedCell:
    def __init__(
        self,
        run: str,
        rank: int,
        seconds: float,
        send: Callable[[Examine | Release], None],
        on_expiry: Callable[[], None],
    ) -> None:
        self.run, self.rank = run, rank
        self._seconds, self._send, self._on_expiry = seconds, send, on_expiry
        # Its trainer can serve no other cell, and lives only for these frames.
        self.is_spent = False
        self._result = Examined(run)
        self._at_rest = asyncio.Event()
        self._at_rest.set()
        self._timer = asyncio.get_running_loop().call_later(seconds, on_expiry)

    async def examine(self, order: Examine) -> Examined:
        if order.action == "interrupt":
            if not self._at_rest.is_set():
                self._send(order)
        elif order.action != "wait":
            if not self._at_rest.is_set():
                return Examined(self.run, problem="it is still running an earlier command")
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._on_expiry)
            self._at_rest.clear()
            self._send(order)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._at_rest.wait(), _POLL_SECONDS)
        return self._result if self._at_rest.is_set() else Examined(self.run, is_busy=True)

    def note(self, result: Examined) -> None:
        self.is_spent |= result.has_diverged
        self._result = result
        self._at_rest.set()

    def release(self) -> bool:
        """Returns whether that frees the trainer. A command that is still running may never end."""
        self._timer.cancel()
        self._send(Release(self.run))
        return self._at_rest.is_set() and not self.is_spent
