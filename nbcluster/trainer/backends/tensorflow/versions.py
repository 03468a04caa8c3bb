"""Whether the overrides may run with this worker's TensorFlow and Keras."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import nbcluster
from nbcluster.protocol import tested
from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backend import Context

CHECK_SECONDS = 300
_CHECK = "nbcluster.trainer.self_check"


class Refusal:
    """In the place of a back end. Each cell fails at once with the reason, and is not retried."""

    checkpoint_state = None

    def __init__(self, reason: str) -> None:
        self.context, self._reason = Context(), reason

    def join(self, order: object) -> NoReturn:
        raise ClusterError(f"The worker on {socket.gethostname()} has {self._reason}")

    def is_echo(self, error: BaseException) -> bool:
        return False


def why_unfit() -> str | None:
    found = {name: import_module(name).__version__ for name in tested.OLDEST}
    for name, version in found.items():
        if too_old := tested.too_old(name, version):
            return f"{too_old}. Run `{tested.upgrade(name)}`."
    newer = [name for name in found if tested.series(found[name]) > tested.NEWEST[name]]
    if not newer or not (broken := _checked_once(found)):
        return None
    named = " and ".join(f"{tested.TITLES[name]} {found[name]}" for name in newer)
    pins = " ".join(f"'{name}=={tested.spelled(tested.NEWEST[name])}.*'" for name in newer)
    return (
        f"{named}, which nbcluster does not yet train right with. A check against a plain fit "
        f"found: {broken.rstrip('.')}. Upgrade nbcluster, or run `pip install {pins}`."
    )


def _checked_once(versions: dict[str, str]) -> str:
    """What broke, if anything. Workers that share a home folder share one check."""
    sources = sorted(Path(nbcluster.__file__).parent.rglob("*.py"))
    key = blob_of(b"".join([repr(versions).encode(), *map(Path.read_bytes, sources)])).digest
    with contextlib.ExitStack() as stack:
        try:
            cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            (folder := Path(cache, "nbcluster", "checks")).mkdir(parents=True, exist_ok=True)
            record = stack.enter_context((folder / key).open("a+"))
            fcntl.flock(record, fcntl.LOCK_EX)
        except (OSError, RuntimeError):
            record = stack.enter_context(tempfile.TemporaryFile("a+"))
        record.seek(0)
        if not (verdict := record.read()).endswith("\n"):
            has_finished, verdict = _check()
            # One that was killed or ran out of time says nothing about these versions.
            record.truncate(0)
            record.write(f"{verdict}\n" if has_finished else "")
        return verdict.strip()


def _check() -> tuple[bool, str]:
    """In a process of its own, since a fork server may run no operation."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "-1",
        "TF_NUM_INTRAOP_THREADS": "1",
    }
    with tempfile.TemporaryDirectory(prefix="nbcluster-") as folder:
        verdict = Path(folder, "verdict")
        command = [sys.executable, "-P", "-m", _CHECK, str(verdict)]
        try:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, timeout=CHECK_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            return False, f"{_last_line(error.stdout)} had not ended after {CHECK_SECONDS} s"
        if verdict.exists():
            return True, verdict.read_text()
        part, words = _last_line(done.stdout), _last_line(done.stderr)
        return False, f"{part} ended with status {done.returncode} ({words})"


def _last_line(output: bytes | None) -> str:
    return (output or b"loading").decode(errors="replace").strip().rpartition("\n")[2][:300]
