"""What the commands share that run until Ctrl-C."""

import logging
import signal
import time
from collections.abc import Coroutine
from typing import Any

import click
import dask.config

from nbcluster.launch.node.lifecycle import run


def say(text: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {text}")


def run_in_foreground(role: Coroutine[Any, Any, None]) -> None:
    # Dask's lines for each connection would bury ours. Its `logging` setting brings them back.
    if not dask.config.get("logging", None) and not dask.config.get("distributed.logging", None):
        logging.getLogger("distributed").setLevel(logging.WARNING)
        # A page of traceback for each missed heartbeat. `join` says it in a line.
        logging.getLogger("distributed.worker").addFilter(
            lambda record: "Failed to communicate with scheduler" not in str(record.msg)
        )
    run(role, [signal.SIGINT, signal.SIGTERM], twice_kills=True)
