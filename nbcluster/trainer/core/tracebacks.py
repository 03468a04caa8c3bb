"""Tracebacks that show the cell's lines, and little of the machinery around them."""

import bdb
import errno
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary, StackSummary
from types import FunctionType

from nbcluster.packages.environment import SITE_FOLDERS
from nbcluster.protocol.errors import DISK_ADVICE, ClusterError
from nbcluster.protocol.spec import Failure

_OURS = str(Path(__file__).parents[2])
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<frozen")
_IN_A_SITE = re.compile("|".join(f"/{name}/" for name in SITE_FOLDERS))
_FRAMEWORKS = ("keras", "tensorflow", "jax", "torch")
_OVERLAY = re.compile(r"(?<![^\s\"'(])/[^\s\"'(]*/(trainer|server)-\w+/(?=site-packages/)")
_LONGEST_MESSAGE = 20_000
# TensorFlow's and PyTorch's.
_OUT_OF_MEMORY = ("ResourceExhaustedError", "OutOfMemoryError")


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def is_the_users(filename: str) -> bool:
    if filename.startswith((_OURS, *_LIBRARIES)) or _IN_A_SITE.search(filename):
        return False
    # A framework may lie anywhere, as in an editable install.
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return not any(filename.startswith(file.removesuffix("__init__.py")) for file in files if file)


def is_users_function(value: object) -> bool:
    return type(value) is FunctionType and is_the_users(value.__code__.co_filename)


def format_frames(
    frames: Iterable[FrameSummary], folder: Path, *, with_library: bool = True
) -> str:
    """The user's frames, and the library frame in which the traceback ends."""
    frames = [frame for frame in frames if not is_ours(frame.filename)]
    own = [frame for frame in frames if is_the_users(frame.filename)]
    shown = own + [frame for frame in frames[-1:] if with_library and own and frame is not own[-1]]
    return f"Traceback (most recent call last):\n{format_stack(shown, folder)}" if shown else ""


def format_stack(frames: list[FrameSummary], folder: Path) -> str:
    return _encodable(_relative("".join(StackSummary.from_list(frames).format()), folder))


def _relative(text: str, folder: Path) -> str:
    """Each rank has its own folders, and equal errors should read the same."""
    text = text.replace(f"{folder}{os.sep}", "")
    return _OVERLAY.sub("", text) if "/site-packages/" in text else text


def describe(error: BaseException, folder: Path, advice: str = "") -> Failure:
    text = format_frames(traceback.extract_tb(error.__traceback__), folder)
    message = _relative(str(error)[:_LONGEST_MESSAGE], folder)
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause and (origin := format_frames(traceback.extract_tb(cause.__traceback__), folder)):
        text = f"{origin}{type(cause).__name__}: {str(cause)[:_LONGEST_MESSAGE]}\n\nThen:\n{text}"

    missing = None
    if advice:
        message += advice
    elif isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        message += (
            f"\nThe worker on {socket.gethostname()} cannot import it. Install the package that "
            f"provides {package} in the notebook, with %pip, and import it by name in the cell. If "
            "the setting nbcluster.ship.packages is off, install it on every worker."
        )
    elif isinstance(error, MemoryError) or type(error).__name__ in _OUT_OF_MEMORY:
        message += (
            f"\nThe worker on {socket.gethostname()} ran out of memory. Try a smaller batch, more "
            "workers, or less data at once."
        )
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += f"\nThe disk of {socket.gethostname()} is full. {DISK_ADVICE}"
    elif isinstance(error, bdb.BdbQuit):
        message, text = "quitting the debugger ends the cell. `c` lets it go on.", ""
    elif isinstance(error, NameError):
        missing = error.name
    elif isinstance(error, FileNotFoundError) and isinstance(error.filename, str | os.PathLike):
        missing = os.fspath(error.filename).replace(f"{folder}{os.sep}", "")
    message = "\n".join([message, *getattr(error, "__notes__", [])])
    kind = "" if type(error) is ClusterError else type(error).__name__
    return Failure(kind, _encodable(message), _encodable(text), missing=missing)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
