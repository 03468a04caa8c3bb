"""A process beside the notebook that outlives a dead kernel, so that a new kernel can rejoin.

It takes its orders as one line of input and prints its address. Another line stops it.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from nbcluster.launch.launcher import FOLDER
from nbcluster.launch.node import UP
from nbcluster.protocol.errors import ClusterError

EXIT_SECONDS = 30
CLUSTER_FILE = "cluster.json"
_LOG_CHARACTERS = 1500


def private_folder(name: str) -> Path:
    folder = Path(FOLDER, name).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise ClusterError(
            f"Cannot make {folder}, for this launch's key: {error.strerror}. Set HOME to a folder "
            "that you can write to."
        ) from None
    return folder


class Beside:
    def __init__(
        self,
        role: str,
        module: str,
        orders: str,
        folder: Path,
        environment: dict[str, str] | None = None,
    ) -> None:
        # In a session of its own, since the kernel's interrupts go to its whole process group.
        with (folder / f"{role}.log").open("a+", errors="replace") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(orders.strip(), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(UP):
                    self.address = str(line.removeprefix(UP).strip())
                    return
            self.close()
            log.seek(0)
            ending = log.read()[-_LOG_CHARACTERS:].strip()
        raise ClusterError(f"The {role} did not start. Its log ends:\n{ending}")

    def close(self) -> None:
        try:
            self._process.communicate("\n", EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
