"""Keeps the panels of ended cells up to date, since any of their runs may yet be forked."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2

_lock = threading.Lock()
# Each with its cell's context, from which ipykernel tells whose output an update is.
_polls: dict[Callable[[], bool], contextvars.Context] = {}


def keep_polling(poll: Callable[[], bool]) -> None:
    """Until it returns False. One thread serves them all."""
    with _lock:
        if not _polls:
            threading.Thread(target=_serve, name="nbcluster", daemon=True).start()
        _polls[poll] = contextvars.copy_context()


def _serve() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        with _lock:
            polls = dict(_polls)
        done = [poll for poll, context in polls.items() if not context.run(_attempt, poll)]
        with _lock:
            for poll in done:
                del _polls[poll]
            if not _polls:
                return


def _attempt(poll: Callable[[], bool]) -> bool:
    try:
        return poll()
    except Exception:
        # The other panels must go on.
        logger.debug("A panel could not be updated", exc_info=True)
        return True
