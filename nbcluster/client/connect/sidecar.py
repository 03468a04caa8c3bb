"""A process of ours next to the notebook. It prints its address; a line of input stops it."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbcluster.protocol.errors import ClusterError

UP = "nbcluster is up at "
_LOG_CHARACTERS = 2000


def announce(address: str) -> None:
    """For the process itself. What it has printed so far may not have ended its line."""
    print(f"\n{UP}{address}", flush=True)


class Sidecar:
    def __init__(self, command: Sequence[str], log: Path, orders: str = "", **options: Any) -> None:
        """`command` follows `python -m`, `orders` is its first input, and `options` are Popen's."""
        self._log = log
        self.address = ""
        with log.open("a") as stream:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stream,
                text=True,
                # The kernel's interrupts go to its whole process group.
                start_new_session=True,
                **options,
            )
        with contextlib.suppress(BrokenPipeError):
            print(orders, end="", file=self.process.stdin, flush=True)

    def await_address(self, title: str) -> str:
        for line in self.process.stdout or ():
            if line.startswith(UP):
                self.address = str(line).removeprefix(UP).strip()
                return self.address
        # Its last words may follow the end of its output.
        end([self])
        ending = self._log.read_text(errors="replace") if self._log.exists() else ""
        raise ClusterError(
            f"The {title} did not start. Its log ends:\n{ending[-_LOG_CHARACTERS:].strip()}"
        )


def end(sidecars: Sequence[Sidecar | None], seconds: float = 30) -> None:
    """All at once. One that takes longer is killed."""
    processes = [sidecar.process for sidecar in sidecars if sidecar]
    for process in processes:
        if process.stdin and process.stdout and not process.stdin.closed:
            process.stdout.close()
            # Closing alone is not seen while a forked child of the kernel holds the pipe.
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write("\n")
    for process in processes:
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
