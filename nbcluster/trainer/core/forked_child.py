"""A process that a cell forks must end with the cell's code, as it would in a script."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from nbcluster.trainer.core import tracebacks


@contextlib.contextmanager
def ends_here() -> Iterator[None]:
    """Beyond this, it would report to the worker as if it were the trainer."""
    trainer = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != trainer:
            _exit(error)
        raise
    if os.getpid() != trainer:
        _exit(SystemExit())


def _exit(error: BaseException) -> NoReturn:
    status = 1
    try:
        if not isinstance(error, SystemExit):
            frames = tracebacks.format_frames(traceback.extract_tb(error.__traceback__), Path.cwd())
            print(frames, *traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
        elif isinstance(error.code, int | None):
            status = (error.code or 0) % 256
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
