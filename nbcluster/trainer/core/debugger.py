"""`input`, `getpass` and IPython's debugger, for a trainer whose user is in a notebook."""

import bdb
import builtins
import getpass
import io
import os
import pdb
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

from IPython.core import debugger
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.protocol.debugging import PromptKind
from nbcluster.trainer.core import tracebacks

# Of what a debugger prints between two prompts.
_MOST_CHARACTERS = 100_000


class Left(BaseException):
    """No command will come, so the debugger lets go."""


class User(Protocol):
    """Whoever answers this trainer's prompts."""

    skips_breakpoints: bool

    def read(self, kind: PromptKind, text: str, asker: "Debugger | None") -> str: ...


class Transcript(io.TextIOBase):
    """Keeps the end of what is written, and may pass it on."""

    def __init__(self, stream: Any = None) -> None:
        self._stream, self._text, self._is_cut = stream, "", False

    def write(self, text: str) -> int:
        if self._stream:
            self._stream.write(text)
        self._is_cut |= len(self._text) + len(text) > _MOST_CHARACTERS
        self._text = (self._text + text)[-_MOST_CHARACTERS:]
        return len(text)

    def take(self) -> str:
        text = f"[Earlier output is left out.]\n{self._text}" if self._is_cut else self._text
        self._text, self._is_cut = "", False
        return text.encode(errors="replace").decode()


class _Current(threading.local):
    debugger: "Debugger | None" = None


_current = _Current()
_user: User | None = None


class Debugger(debugger.Pdb):
    """It shows none of our frames, and never stops outside the user's code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The worker's ~/.pdbrc is not the user's, and a trainer gets no keyboard's signal.
        kwargs.update(nosigint=True, readrc=False)
        super().__init__(*args, **kwargs)
        self.completekey = ""
        self.transcript = Transcript(self.stdout)
        self.stdout: Any = self.transcript

    def set_trace(self, frame: FrameType | None = None, **kwargs: Any) -> None:
        if _user and not _user.skips_breakpoints:
            super().set_trace(frame or sys._getframe(1), **kwargs)  # type: ignore[no-untyped-call]

    def cmdloop(self, intro: Any = None) -> None:
        outer, _current.debugger = _current.debugger, self
        try:
            super().cmdloop(intro)
        except Left:
            self.let_go()
        finally:
            _current.debugger = outer

    def let_go(self) -> None:
        self.clear_all_breaks()
        self.set_continue()

    def stop_here(self, frame: FrameType) -> bool:
        if tracebacks.is_ours(frame.f_code.co_filename):
            return False
        callers = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        stops = super().stop_here(frame)  # type: ignore[no-untyped-call]
        return stops and any(map(tracebacks.is_the_users, callers))

    def get_stack(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        stack, at = bdb.Bdb.get_stack(self, *args, **kwargs)
        names = [frame.f_code.co_filename for frame, _ in stack]
        first = next((n for n, name in enumerate(names) if tracebacks.is_the_users(name)), 0)
        kept = [n for n in range(first, len(stack)) if not tracebacks.is_ours(names[n])]
        if not kept:
            return stack, at
        return [stack[n] for n in kept], max(sum(n <= at for n in kept) - 1, 0)


def install(shell: InteractiveShell) -> None:
    """For the trainer's life, since a module may hold on to any of these."""
    builtins.input, getpass.getpass = _input, _getpass
    pdb.Pdb = debugger.Pdb = Debugger  # type: ignore[misc]
    # For ipdb, and for %debug in a cell.
    shell.InteractiveTB.debugger_cls = Debugger
    os.register_at_fork(after_in_child=_forget_user)


@contextmanager
def answered_by(user: User) -> Iterator[None]:
    global _user
    _user = user
    try:
        yield
    finally:
        _user = None
        # The class holds them, and the trainer goes on to other cells.
        bdb.Breakpoint.clearBreakpoints()


def _forget_user() -> None:
    global _user
    _user = None


def _input(prompt: object = "", /) -> str:
    return _read("input", prompt)


def _getpass(prompt: str = "Password: ", stream: object = None, **options: object) -> str:
    return _read("password", prompt)


def _read(kind: PromptKind, prompt: object) -> str:
    asker = _current.debugger
    if _user is None:
        if asker:
            raise Left
        raise EOFError("Only a running cell's own process can ask for input.")
    text = str(prompt).encode(errors="replace").decode()
    return _user.read("debugger" if asker and kind == "input" else kind, text, asker)


# They stand in for these, also in a pickle. TensorFlow's AutoGraph calls one with this mark as is.
vars(_input)["autograph_info__"] = vars(_getpass)["autograph_info__"] = None
_input.__module__, _input.__qualname__ = "builtins", "input"
_getpass.__module__, _getpass.__qualname__ = "getpass", "getpass"
