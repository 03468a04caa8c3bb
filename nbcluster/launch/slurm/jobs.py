"""The Slurm jobs of one launch, which share a name."""

import contextlib
import getpass
import logging
import os
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbcluster.launch.bare.build import PROGRESS
from nbcluster.protocol.errors import ClusterError

COMMAND_SECONDS = 60
LEAVE_SECONDS = 15
_LINES_KEPT = 15
_LIVE = {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD", "RESIZING"}
_SHORTER = "Give a shorter --time, or another --partition."
_SMALLER = "Check --time, --gpus, --cores and --memory against `sinfo -o '%P %l %G %c %m'`."
# Slurm takes such a job, and then keeps it in the queue for ever.
_HOPELESS = {
    "PartitionTimeLimit": _SHORTER,
    "QOSMaxWallDurationPerJobLimit": _SHORTER,
    "AssocMaxWallDurationPerJobLimit": _SHORTER,
    "PartitionConfig": _SMALLER,
    "BadConstraints": _SMALLER,
    "QOSMaxGRESPerJob": _SMALLER,
    "QOSMaxCpuPerJobLimit": _SMALLER,
    "QOSMaxMemoryPerJob": _SMALLER,
    "InvalidQOS": "Check the QOS given with --sbatch.",
    "AccountNotAllowed": "Give an --account that may use this --partition.",
}

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    state: str
    reason: str


def environment() -> dict[str, str]:
    """Without what would hide our jobs from squeue and scancel, or hand them the kernel's GPUs."""
    dropped = ("SQUEUE_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT", "CUDA_VISIBLE_DEVICES")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def tail(log: str) -> str:
    return "\n".join(line[:500] for line in log.strip().splitlines()[-_LINES_KEPT:])


class Jobs:
    def __init__(self, name: str) -> None:
        self.name = name
        self._selection = (f"--name={name}", f"--user={getpass.getuser()}")
        self.cancel_command = ("scancel", *self._selection)
        # Those that should be running, oldest first.
        self._wanted: list[str] = []
        self._may_exist = False

    def scale(self, count: int, sbatch: Sequence[str], script: str) -> None:
        listed = self._list() if self._may_exist else {}
        live = [job for job in self._wanted if job in listed and listed[job].state in _LIVE]
        live.sort(key=lambda job: listed[job].state != "RUNNING")
        # This takes in a job whose sbatch timed out, and yet was accepted.
        surplus = [job for job in listed if listed[job].state in _LIVE and job not in live[:count]]
        if surplus:
            logger.info("Cancelling the surplus jobs %s", ", ".join(surplus))
            _run(["scancel", *surplus])
        self._wanted = live[:count]
        while len(self._wanted) < count:
            self._may_exist = True
            try:
                printed = _run(sbatch, script)
            except ClusterError as error:
                raise ClusterError(
                    f"{error}\n--dry-run shows what was asked for, and "
                    "`sinfo -o '%P %l %G %c %m'` what each partition has."
                ) from None
            # A site's wrapper may print more, and a federation adds ";CLUSTER".
            ids = (line.partition(";")[0].strip() for line in reversed(printed.splitlines()))
            if not (job := next(filter(str.isdigit, ids), None)):
                raise ClusterError(f"sbatch printed no job's number:\n{tail(printed)}")
            logger.info("Submitted job %s, named %s", job, self.name)
            self._wanted.append(job)

    def waiting_reason(self, logs: Path) -> str | None:
        try:
            listed = self._list()
        except ClusterError as error:
            # A busy controller is no reason to give up a place in the queue.
            return " ".join(str(error).split())
        reasons: Counter[str] = Counter()
        for job in self._wanted:
            state, reason = listed.get(job, _Job("ENDED", ""))
            # COMPLETING may yet turn into PENDING, when a preempted job is put back.
            if state not in _LIVE and state != "COMPLETING":
                raise ClusterError(_obituary(job, state, logs / f"{job}.log"))
            if state == "PENDING" and reason in _HOPELESS:
                raise ClusterError(f"Slurm will not start job {job}: {reason}. {_HOPELESS[reason]}")
            has_reason = state == "PENDING" and reason != "None"
            step = _building(logs / f"{job}.log") if state == "RUNNING" else None
            reasons[f"pending: {reason}" if has_reason else step or state.lower()] += 1
        return ", ".join(f"{number} {words}" for words, number in reasons.items()) or None

    def close(self) -> None:
        if not self._may_exist:
            return
        deadline = time.monotonic() + LEAVE_SECONDS
        try:
            _run(self.cancel_command)
            while time.monotonic() < deadline:
                states = {job.state for job in self._list().values()}
                if not states & {*_LIVE, "COMPLETING"}:
                    return
                time.sleep(0.5)
            # A node's clean-up can be slow, and is out of our hands.
            if states & _LIVE:
                raise ClusterError("Slurm still lists them.")
        except ClusterError as error:
            raise ClusterError(
                f"Jobs may be left in the queue. {error}\n"
                f"Cancel them with: {shlex.join(self.cancel_command)}"
            ) from None

    def _list(self) -> dict[str, _Job]:
        command = ["squeue", "--noheader", "--all", "--states=all", "--format=%i|%T|%r"]
        rows = (line.split("|", 2) for line in _run([*command, *self._selection]).splitlines())
        return {row[0].strip(): _Job(row[1], row[2].strip()) for row in rows if len(row) == 3}


def _building(log: Path) -> str | None:
    """What a job is doing, if it is building an environment."""
    with contextlib.suppress(OSError):
        last = log.read_text(errors="replace").rstrip().rpartition("\n")[2]
        return last.removeprefix(PROGRESS) if last.startswith(PROGRESS) else None
    return None


def _obituary(job: str, state: str, log: Path) -> str:
    summary = f"Slurm job {job} ended ({state}) while the cluster waited for workers."
    try:
        return f"{summary} Its log ends:\n{tail(log.read_text(errors='replace')) or '(empty)'}"
    except OSError:
        if state == "CANCELLED":
            return summary
        return (
            f"{summary} It left no log in {log.parent}. If the nodes cannot see that folder, set "
            "Dask's jobqueue.slurm.shared-temp-directory to one that they share."
        )


def _run(command: Sequence[str], script: str = "") -> str:
    try:
        # In a session of its own, since the kernel's interrupts go to its whole process group.
        done = subprocess.run(
            command,
            input=script,
            env=environment(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} did not answer within {COMMAND_SECONDS} s.") from None
    except OSError as error:
        raise ClusterError(f"Cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        raise ClusterError(f"{command[0]} failed:\n{tail(done.stderr or done.stdout)}")
    return done.stdout
