"""Which folder gets the event files of a run or a sweep."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nbcluster.client.filenames import folder_name
from nbcluster.client.options import RunOptions
from nbcluster.store.folder import is_url

LOG_ROOT = Path("logs", "nbcluster")


def next_name(kind: str, taken: Collection[str]) -> str:
    """KIND-N, after the highest so far. An earlier kernel may have left only that one's folder."""
    names = [*taken, *(folder.name for folder in LOG_ROOT.glob(f"{kind}-*"))]
    numbers = (re.fullmatch(rf"{kind}-([0-9]{{1,6}})", name) for name in names)
    return f"{kind}-{max((int(number[1]) for number in numbers if number), default=0) + 1}"


def for_run(name: str, options: RunOptions, taken: Collection[Path]) -> Path:
    """A run in line has not made its folder yet, so those of known runs are `taken`."""
    return given(options) or unused(Path.cwd() / LOG_ROOT, name, taken)


def unused(root: Path, name: str, taken: Collection[Path]) -> Path:
    return next(f for f in _candidates(root, name) if not (f in taken or f.exists()))


def for_sweep(name: str, options: RunOptions, taken: Collection[Path]) -> Path:
    """Never one that holds trials of this name: their values and files would be mixed up."""
    first_trial = f"{folder_name(name)}.1"
    if named := given(options):
        folders = itertools.chain([named], _numbered(named, name))
        return next(folder for folder in folders if not (folder / first_trial).exists())
    defaults = _candidates(Path.cwd() / LOG_ROOT, name)
    return next(f for f in defaults if not (f / first_trial in taken or f.exists()))


def given(options: RunOptions) -> Path | None:
    """A URL is only where the run is stored. Event files are written here, and then copied."""
    if options.logdir is None or is_url(options.logdir):
        return None
    return Path(options.logdir).expanduser().absolute()


def _candidates(root: Path, name: str) -> Iterator[Path]:
    return itertools.chain([root / folder_name(name)], _numbered(root, name))


def _numbered(root: Path, name: str) -> Iterator[Path]:
    return (root / f"{folder_name(name)}-{number}" for number in itertools.count(2))
