"""Catching what a cell prints, from Python and from below it."""

import codecs
import io
import os
from pathlib import Path
from typing import Literal

from nbcluster.protocol.frames import NATIVE_LOGS
from nbcluster.startup_noise import GlooFilter, NoiseFilter
from nbcluster.trainer.core.outbox import Outbox


class CapturedStream(io.TextIOBase):
    """Stands for sys.stdout or sys.stderr for the trainer's life, since loggers hold on to it."""

    encoding = "utf-8"

    def __init__(self, name: Literal["stdout", "stderr"], descriptor: int) -> None:
        self._name: Literal["stdout", "stderr"] = name
        self._descriptor = descriptor
        self._outbox: Outbox | None = None
        self._pid = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._noise = NoiseFilter() if name == "stderr" else GlooFilter()
        self.buffer = io.FileIO(descriptor, "w", closefd=False)

    def follow(self, folder: Path) -> None:
        """The descriptor leads to a file there, which still speaks after a crash."""
        self._pid = os.getpid()
        self._log = (folder / NATIVE_LOGS[self._name]).open("rb", buffering=0)

    def attach(self, outbox: Outbox) -> None:
        os.ftruncate(self._descriptor, 0)
        self._log.seek(0)
        self._outbox = outbox
        outbox.pollers.append(self._poll)

    def detach_outbox(self) -> None:
        self._outbox = None

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._outbox and os.getpid() == self._pid:
            self._outbox.write(self._name, text)
        else:
            self.buffer.write(text.encode(errors="replace"))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        # Keras redraws its progress bar in place only on a terminal or in a kernel.
        return self._name == "stdout"

    def _poll(self) -> None:
        if self._outbox and (text := self._decoder.decode(self._log.readall())):
            self._outbox.write(self._name, self._noise.feed(text))
