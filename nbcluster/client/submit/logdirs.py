"""Which folder gets the event files of a run or a sweep."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nbcluster.client.filenames import folder_name
from nbcluster.client.options import RunOptions

LOG_ROOT = Path("logs", "nbcluster")


def next_name(kind: str, taken: Collection[str]) -> str:
    """KIND-N, after the highest so far. An earlier kernel may have left only that one's folder."""
    names = [*taken, *(folder.name for folder in LOG_ROOT.glob(f"{kind}-*"))]
    numbers = (re.fullmatch(rf"{kind}-([0-9]{{1,6}})", name) for name in names)
    return f"{kind}-{max((int(number[1]) for number in numbers if number), default=0) + 1}"


def for_run(name: str, options: RunOptions, taken: Collection[Path]) -> Path:
    """A run in line has not made its folder yet, so those of known runs are `taken`."""
    if given := _given(options):
        return given
    return next(folder for folder in _defaults(name) if not (folder in taken or folder.exists()))


def for_sweep(name: str, options: RunOptions, taken: Collection[Path]) -> Path:
    """Never one that holds trials of this name: their values and files would be mixed up."""
    first_trial = f"{folder_name(name)}.1"
    if given := _given(options):
        folders = itertools.chain([given], _numbered(given, name))
        return next(folder for folder in folders if not (folder / first_trial).exists())
    return next(f for f in _defaults(name) if not (f / first_trial in taken or f.exists()))


def _given(options: RunOptions) -> Path | None:
    return None if options.logdir is None else Path(options.logdir).expanduser().absolute()


def _defaults(name: str) -> Iterator[Path]:
    root = Path.cwd() / LOG_ROOT
    return itertools.chain([root / folder_name(name)], _numbered(root, name))


def _numbered(root: Path, name: str) -> Iterator[Path]:
    return (root / f"{folder_name(name)}-{number}" for number in itertools.count(2))
