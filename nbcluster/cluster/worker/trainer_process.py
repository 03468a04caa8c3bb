"""A worker's handle on one trainer process."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import dask.config

from nbcluster.cluster.worker.ports import reserved_address
from nbcluster.protocol.frames import HEADER, NATIVE_LOGS, frame
from nbcluster.protocol.message import decode
from nbcluster.protocol.orders import FromTrainer, Pulse, RankReport, ToTrainer
from nbcluster.protocol.spec import Framework

LOG_TAIL_BYTES = 3000
MEMORY_STATISTICS = Path("/proc/vmstat")
_NANNY_ONLY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A cell may print its environment.
_MAY_HOLD_KEYS = re.compile("DASK_(INTERNAL_INHERIT_CONFIG|DISTRIBUTED__.*TLS__)", re.IGNORECASE)


def _out_of_memory_kills() -> int | None:
    """Linux counts them for the whole machine, those of a container's or a job's limit too."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", MEMORY_STATISTICS.read_text(), re.MULTILINE):
            return int(count[1])
    return None


def trainer_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # Dask's nanny holds its workers to one thread each; a trainer should have the machine.
    nanny = dask.config.get("distributed.nanny.pre-spawn-environ")
    for name in (*_NANNY_ONLY, "MALLOC_TRIM_THRESHOLD_"):
        if environment.get(name) == str(nanny.get(name)):
            del environment[name]
    for name in filter(_MAY_HOLD_KEYS.match, os.environ):
        del environment[name]
    environment.pop("TF_CONFIG", None)
    environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    return environment | {
        "KERAS_BACKEND": "tensorflow",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # Sets of strings must iterate in one order on all ranks.
        "PYTHONHASHSEED": "0",
    }


class TrainerProcess:
    """It leads its own process group, and ends that group when its socket closes."""

    def __init__(
        self,
        framework: Framework,
        scratch: Path,
        blob_folder: Path,
        on_report: Callable[["TrainerProcess", RankReport], None],
        on_exit: Callable[["TrainerProcess", str], None],
    ) -> None:
        self.framework = framework
        self.local_rank = 0
        self.messages = 0
        self._kills_before = _out_of_memory_kills()
        self.kernel: str | None = None
        self.gang: str | None = None
        self.formed_by: str | None = None
        self._address = ""
        self._reservation = contextlib.ExitStack()
        self.folder = Path(tempfile.mkdtemp(prefix="trainer-", dir=scratch))
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        ours, theirs = socket.socketpair()
        with (
            theirs,
            (self.folder / NATIVE_LOGS["stdout"]).open("ab") as stdout,
            (self.folder / NATIVE_LOGS["stderr"]).open("ab") as stderr,
        ):
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "nbcluster.trainer",
                    str(theirs.fileno()),
                    blob_folder,
                    framework,
                ],
                cwd=self.folder,
                env=trainer_environment(),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._socket, self.pid = ours, self._process.pid
        self.task = asyncio.create_task(self._serve(on_report, on_exit))

    def address_on(self, ip: str) -> str:
        """Where its peers will find it, for life."""
        self._address = self._address or self._reservation.enter_context(reserved_address(ip))
        return self._address

    def note_cell(self) -> None:
        """Kills for memory that came before this cell say nothing of its death."""
        self._kills_before = _out_of_memory_kills()

    def send(self, message: ToTrainer) -> None:
        self._outbox.put_nowait(frame(message))

    def kill(self) -> None:
        # Only a process that is not yet reaped still owns its id.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _serve(
        self,
        on_report: Callable[["TrainerProcess", RankReport], None],
        on_exit: Callable[["TrainerProcess", str], None],
    ) -> None:
        reader, writer = await asyncio.open_connection(sock=self._socket)
        writing = asyncio.create_task(self._write(writer))
        try:
            while True:
                (length,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                message = decode(await reader.readexactly(length), FromTrainer)
                self.messages += 1
                if not isinstance(message, Pulse):
                    on_report(self, message)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writing.cancel()
            self.kill()
            writer.close()
            self._reservation.close()
            code = await asyncio.to_thread(self._process.wait)
            on_exit(self, self._obituary(code))
            await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    async def _write(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(await self._outbox.get())

    def _obituary(self, code: int) -> str:
        how = f"exited with code {code}"
        if code < 0:
            how = f"was ended by {signal.Signals(-code).name}"
        if code == -signal.SIGKILL:
            kills = _out_of_memory_kills()
            if kills is None:
                how += ", which often means that the machine ran out of memory"
            elif kills != self._kills_before:
                how = "ran out of memory and was killed. Try a smaller batch, or less data at once"
        with (self.folder / NATIVE_LOGS["stderr"]).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        last_words = f" Its last output:\n{tail}" if tail else ""
        return f"Its trainer on {socket.gethostname()} {how}.{last_words}"
