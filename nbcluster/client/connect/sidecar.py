"""A process of ours next to the notebook. It prints its address; a line of input stops it."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbcluster import settings
from nbcluster.protocol.errors import ClusterError

UP = "nbcluster is up at "
EXIT_SECONDS, _LOG_CHARACTERS = 30, 2000


def announce(address: str) -> None:
    """For the process itself. What it has printed so far may not have ended its line."""
    print(f"\n{UP}{address}", flush=True)


class Sidecar:
    def __init__(self, command: Sequence[str], log: Path, orders: str = "", **options: Any) -> None:
        """`command` follows `python -m`, `orders` is its first input, and `options` are Popen's."""
        # Held open, since a scheduler that fails deletes its folder.
        self.log, self.address = log.open("a+", errors="replace"), ""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            # The kernel's interrupts go to its whole process group.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            **options,
        )
        with contextlib.suppress(OSError):
            print(orders, end="", file=self.process.stdin, flush=True)

    def await_address(self, title: str) -> str:
        seconds, began = settings.seconds("start-timeout"), time.monotonic()
        (deadline := threading.Timer(seconds, self.process.kill)).start()
        try:
            for line in self.process.stdout or ():
                if line.startswith(UP):
                    self.address = str(line).removeprefix(UP).strip()
                    return self.address
            is_late = time.monotonic() - began >= seconds
        finally:
            deadline.cancel()
        # Its last words may follow the end of its output.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
        self.log.seek(0)
        ending = self.log.read()[-_LOG_CHARACTERS:].strip()
        late = f" within {seconds:g} s (nbcluster.start-timeout)" if is_late else ""
        raise ClusterError(f"The {title} did not start{late}. Its log ends:\n{ending}")


def end(sidecars: Sequence[Sidecar | None], seconds: float = EXIT_SECONDS) -> None:
    """All at once. One that takes longer is killed."""
    for sidecar in filter(None, sidecars):
        sidecar.log.close()
        if (process := sidecar.process).stdin and process.stdout and not process.stdin.closed:
            process.stdout.close()
            # Closing alone is not seen while a forked child of the kernel holds the pipe.
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write("\n")
    for sidecar in filter(None, sidecars):
        try:
            sidecar.process.wait(seconds)
        except subprocess.TimeoutExpired:
            sidecar.process.kill()
            # One that is stuck inside a driver outlives the signal.
            with contextlib.suppress(subprocess.TimeoutExpired):
                sidecar.process.wait(seconds)
