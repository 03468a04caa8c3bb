"""Where this rank is: for `%cluster stack`, for a stall report, and to tell prompts apart."""

import faulthandler
import os
import sys
import threading
import traceback
from pathlib import Path
from traceback import FrameSummary
from types import FrameType

from nbcluster.protocol.debugging import STACK_LOG, STACK_SIGNAL, Located
from nbcluster.trainer.core import tracebacks

# By a function of ours that is on the stack. The first that fits counts.
_STATUSES = {
    "_await_reply": "at a prompt",
    "form_gang": "meeting the other ranks",
    "open_inputs": "opening the cell's inputs",
    "_decide": "paused",
    "sum_ranks": "waiting for other ranks",
    "meet": "waiting for other ranks",
    "ask": "waiting for a package",
}
# AutoGraph's copy of a function has another file name in each process.
_GENERATED = "__autograph_generated_file"


def dump_at_signal(folder: Path) -> None:
    """For when a native call holds the GIL, and no thread of ours can answer."""
    log = os.open(folder / STACK_LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, log, all_threads=True)


def locate(run: str, folder: Path) -> Located:
    threads = {key: traceback.extract_stack(top) for key, top in sys._current_frames().items()}
    main = threads.pop(threading.main_thread().ident or 0)
    # Such as a replica's, or one that reads the data.
    others = [frames for frames in threads.values() if _users(frames)]
    ours = {f.name for frames in (main, *others) for f in frames if tracebacks.is_ours(f.filename)}
    status = next((text for name, text in _STATUSES.items() if name in ours), "")
    stack = tracebacks.format_stack(_users(main), folder)
    for text in sorted({tracebacks.format_stack(_users(frames), folder) for frames in others}):
        stack += f"  In another thread:\n{text}"
    last = main[-1]
    is_library = not (tracebacks.is_ours(last.filename) or tracebacks.is_the_users(last.filename))
    innermost = tracebacks.format_stack([last], folder) if is_library and not status else ""
    status = status or ("running" if stack else "starting or ending the cell")
    return Located(run, status, stack, "" if others else innermost)


def place_of(frame: FrameType | None, folder: Path) -> str:
    """The user's lines that lead to a frame, alike on all ranks."""
    lines = [
        f"{'' if _GENERATED in name else name.removeprefix(str(folder))}:{line}"
        for each, line in (traceback.walk_stack(frame) if frame else ())
        if tracebacks.is_the_users(name := each.f_code.co_filename)
    ]
    return " ".join(lines)


def _users(frames: list[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in frames if tracebacks.is_the_users(frame.filename)]
