"""Names that this machine's disks can hold. A worker's Linux allows more than Windows does."""

import re
import sys

# Disks allow 255. The rest is for a number, such as a trial's.
_LONGEST_BYTES = 200
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


def folder_name(name: str) -> str:
    """For a run's name, whose characters may take four bytes each."""
    return _storable(name.encode()[:_LONGEST_BYTES].decode(errors="ignore"))


def local_path(path: str) -> str:
    """For a path from a worker. Windows would hide `model-12:30` inside a file `model-12`."""
    if sys.platform != "win32":
        return path
    return "/".join(map(_storable, re.split(r"[/\\]", path)))


def _storable(name: str) -> str:
    if sys.platform != "win32" or name in (".", ".."):
        return name
    return ("_" if _DEVICE.match(name) else "") + _NOT_ON_WINDOWS.sub("_", name)
