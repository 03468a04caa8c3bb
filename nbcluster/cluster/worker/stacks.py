"""Where a trainer is, when it cannot say so itself."""

import asyncio
import contextlib
import os
import re
from traceback import FrameSummary, StackSummary

import psutil

from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol.debugging import STACK_LOG, STACK_SIGNAL, Located
from nbcluster.protocol.spec import RunSpec

_DUMP_SECONDS = 0.3
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_NOT_THE_USERS = re.compile(r"^<frozen|/lib/python3|-packages/|/nbcluster/(trainer|shipping)/")


async def of_silent(trainer: TrainerProcess, spec: RunSpec) -> Located:
    log, dump = trainer.folder / STACK_LOG, ""
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(trainer.pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return Located(spec.id, "frozen: its process is stopped")
        os.truncate(log, 0)
        os.kill(_bystander(process), STACK_SIGNAL)
        await asyncio.sleep(_DUMP_SECONDS)
        dump = log.read_text(errors="replace")
    if not dump:
        return Located(spec.id, "frozen: its process does not answer")
    # The main thread comes last, with its innermost frame first.
    found = _FRAME.findall(dump.rpartition("(most recent call first):")[2])[::-1]
    frames = [_frame(trainer, spec, *each) for each in found]
    own = [frame for frame in frames if not _NOT_THE_USERS.search(frame.filename)]
    innermost = [frame for frame in frames[-1:] if frame not in own]
    return Located(spec.id, "in a native call that blocks Python", _text(own), _text(innermost))


def _bystander(process: psutil.Process) -> int:
    """Linux gives a signal to the thread that is named. The main one's call would be cut short."""
    threads = (thread.id for thread in process.threads()) if psutil.LINUX else ()
    return int(min((each for each in threads if each != process.pid), default=process.pid))


def _frame(trainer: TrainerProcess, spec: RunSpec, file: str, line: str, name: str) -> FrameSummary:
    lines = spec.source.split("\n") if file == spec.filename else []
    source = "".join(lines[int(line) - 1 : int(line)])
    # Each rank has its own folder, and equal stacks should read the same.
    return FrameSummary(file.removeprefix(f"{trainer.folder}/"), int(line), name, line=source)


def _text(frames: list[FrameSummary]) -> str:
    return "".join(StackSummary.from_list(frames).format())
