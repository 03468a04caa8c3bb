"""What the long-running commands share."""

import asyncio
import logging
import signal
import time
from typing import Any

import click
import dask.config
from distributed import Scheduler, Worker


class _WithoutHttp:
    """Dask always opens an HTTP port, which TLS does not guard, even with its dashboard off.
    Loopback would not do: on a shared machine it is open to every account."""

    def start_http_server(self, *arguments: Any, **keywords: Any) -> None:
        pass


class TlsOnlyScheduler(_WithoutHttp, Scheduler):
    pass


class TlsOnlyWorker(_WithoutHttp, Worker):
    # So the worker plugin leaves the signal alone, and hands its run over as it is torn down.
    closes_on_sigterm = True


def say(text: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {text}")


def quiet_dask() -> None:
    """Its lines for each connection would bury ours. Its `logging` setting brings them back."""
    if not dask.config.get("logging", None) and not dask.config.get("distributed.logging", None):
        logging.getLogger("distributed").setLevel(logging.WARNING)
        # A page of traceback for each missed heartbeat. `join` says it in a line.
        logging.getLogger("distributed.worker").addFilter(
            lambda record: "Failed to communicate with scheduler" not in str(record.msg)
        )


def told_to_stop() -> "asyncio.Task[Any]":
    """Ends at the first SIGTERM or Ctrl-C. A second one ends the process at once."""
    told, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int) -> None:
        if told.is_set():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        told.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    return asyncio.create_task(told.wait())
