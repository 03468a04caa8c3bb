"""`nbcluster serve` and `nbcluster join` as real processes, on loopback."""

import itertools
import json
import os
import subprocess
import sys

import psutil

from tests.support import PATIENCE, wait_until

NBCLUSTER = [sys.executable, "-m", "nbcluster.cli"]
ON_LOOPBACK = ["--host", "127.0.0.1", "--port", "0"]
_numbers = itertools.count()


def nbcluster_command(*arguments, cwd):
    command = [*NBCLUSTER, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


class Command:
    """One that goes on until it is told to stop."""

    def __init__(self, folder, *arguments, **environment):
        self._log = folder / f"{arguments[0]}-{next(_numbers)}.log"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*NBCLUSTER, *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times or self.process.poll() is not None)
        assert self.output.count(text) >= times, self.output
        return self

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
        return self.process.wait(PATIENCE)

    def listening(self):
        return [tuple(c.laddr) for c in self.process.net_connections() if c.status == "LISTEN"]


class Served:
    """A cluster file in `folder`, and its processes, which end with `stack`."""

    def __init__(self, stack, folder):
        self._stack, self.folder, self.file = stack, folder, folder / "cluster.json"

    def serve(self, *flags, **environment):
        flags = flags if self.file.exists() else [*ON_LOOPBACK, *flags]
        command = Command(self.folder, "serve", self.file, *flags, **environment)
        return self._stack.enter_context(command).says("%cluster connect")

    def join(self, **environment):
        return self._stack.enter_context(Command(self.folder, "join", self.file, **environment))

    @property
    def fields(self):
        return json.loads(self.file.read_text())

    def leaks(self, text):
        """Whether the text holds any of the key's secret part, whatever its line breaks."""
        secret = self.fields["key"][48:88]
        return any(secret[start : start + 12] in text for start in range(0, 28, 4))
