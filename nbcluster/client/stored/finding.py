"""Finding stored runs: by folder, by name, or by their cell."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from nbcluster.client.flags import suggestion
from nbcluster.client.options import plain_name
from nbcluster.client.stored.old_folders import OldFolder
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import STORED_RUN, RunSpec
from nbcluster.store.folder import LocalFolder, folder_at, is_url
from nbcluster.store.journal import Line, shared_history
from nbcluster.store.reading import Stored
from nbcluster.store.record import RECORD, Record, own_folder

Found = Stored | OldFolder
AnyFound = TypeVar("AnyFound", bound=Found)

_MOST_NAMED = 10
# Of its words, for a cell to pass for an edit of a stored run's.
_SIMILAR = 0.7


class NotFoundError(ClusterError):
    pass


def in_folder(place: str | Path) -> list[Stored]:
    """A log folder's, oldest first, or the one whose own folder it is."""
    try:
        folder = folder_at(place)
        names = folder.names()
    except OSError as error:
        raise ClusterError(f"{place} cannot be read: {error}") from None
    inner = (
        [folder] if RECORD in names else [folder.at(n) for n in names if STORED_RUN.fullmatch(n)]
    )
    return _by_age(filter(None, map(Stored.open, inner)))


def in_notebooks_folder(*, with_trials: bool = False) -> list[Stored]:
    """Oldest first. One that cannot be read is left out: `find` says why."""
    patterns = ["*", "*/*"] if with_trials else ["*"]
    found = []
    for file in (f for p in patterns for f in _root().glob(f"{p}/nbcluster-*/{RECORD}")):
        with contextlib.suppress(OSError, ClusterError):
            status = file.stat()
            if record := _record_in(file, status.st_mtime_ns, status.st_ino):
                found.append(Stored(LocalFolder(file.parent), record))
    return _by_age(found)


@lru_cache(maxsize=2000)
def _record_in(file: Path, *version: int) -> Record | None:
    stored = Stored.open(LocalFolder(file.parent))
    return stored.record if stored else None


def everything() -> list[Found]:
    """With the folders that have only event files."""
    folders = (folder for folder in _root().glob("*") if not _has_stored_runs(folder))
    return _by_age([*in_notebooks_folder(), *filter(None, map(OldFolder.open, folders))])


def find(wanted: str | os.PathLike[str]) -> Found:
    text = os.fspath(wanted).strip()
    if isinstance(wanted, str) and (named := _named(text)):
        return named[-1]
    places = [text] if is_url(text) else [Path(text).expanduser().absolute(), _root() / text]
    for place in places if text else ():
        if found := in_folder(place):
            return found[-1]
        # Not a parent of many runs' folders, nor a whole disk.
        if isinstance(place, Path) and (old := OldFolder.open(place)):
            return old
    names = list(dict.fromkeys(name_of(run) for run in everything()))[-_MOST_NAMED:]
    hint = suggestion(text, names) if names else f"There is none under {_root()}."
    raise NotFoundError(
        f"No stored run has the name or the folder {text!r}. {hint} For a run that had a --logdir, "
        "give that folder."
    )


def named_or_latest(name: str | None) -> Stored:
    if name is not None:
        return with_checkpoints(find(name))
    if not (stored := in_notebooks_folder()):
        raise ClusterError(f"There is no stored run under {_root()}. Train in a %%cluster cell.")
    return stored[-1]


def for_attaching(spec: RunSpec, logdir: Path) -> tuple[RunSpec, list[Line]]:
    """Where this kernel is to store another's run, and what that had before the scheduler's log."""
    if not (storage := spec.storage):
        return spec, []
    with contextlib.suppress(ClusterError, OSError):
        if stored := Stored.open(folder_at(storage.folder)):
            return spec, shared_history(stored.lines(), spec.origin.counts) if spec.origin else []
    if not storage.by_scheduler and not is_url(storage.folder):
        storage = replace(storage, folder=str(logdir / own_folder(storage.id)))
    return replace(spec, storage=storage), []


def _named(name: str) -> list[Found]:
    def matching(runs: Iterable[Found]) -> list[Found]:
        return [run for run in runs if plain_name(name_of(run)) == plain_name(name)]

    return matching(in_notebooks_folder()) or matching(in_notebooks_folder(with_trials=True))


def name_of(run: Found) -> str:
    return run.record.name if isinstance(run, Stored) else run.name


def with_checkpoints(run: Found) -> Stored:
    if not isinstance(run, Stored):
        raise ClusterError(
            f"{run.folder} has only curves: nbcluster 0.1 wrote it, or the setting "
            "nbcluster.store.runs was off. It has no checkpoint."
        )
    return run


def meant_by_resume(
    given: bool | str | os.PathLike[str], source: str, name: str | None, logdir: str | Path | None
) -> Stored:
    near = in_folder(logdir) if logdir else in_notebooks_folder()
    if not isinstance(given, bool):
        own = [run for run in near if run.record.name == given]
        return own[-1] if own else with_checkpoints(find(given))
    if found := last_of_cell(near, source, name) or (not name and _most_similar(near, source)):
        return found
    what = f"named {name}" if name else "of this cell"
    names = list(dict.fromkeys(run.record.name for run in near))[-_MOST_NAMED:]
    choices = f" Or say which, as in `--resume {names[-1]}`: {', '.join(names)}." if names else ""
    raise ClusterError(
        f"--resume: there is no stored run {what} in {logdir or _root()}. To begin one, run the "
        f"cell without --resume.{choices}"
    )


def last_of_cell(runs: list[Stored], source: str, name: str | None) -> Stored | None:
    """By its name if it has one. Otherwise by its code, whatever the numbers and comments."""
    if name:
        return next((run for run in reversed(runs) if run.record.name == name), None)
    words = _words(source)
    return next((run for run in _cells(runs) if _words(run.record.source) == words), None)


def _most_similar(runs: list[Stored], source: str) -> Stored | None:
    def similarity(run: Stored) -> float:
        return difflib.SequenceMatcher(None, _words(run.record.source), _words(source)).ratio()

    best = max(_cells(runs), key=similarity, default=None)
    return best if best and similarity(best) >= _SIMILAR else None


def _cells(runs: list[Stored]) -> Iterator[Stored]:
    """Latest first. A fork has its parent's code, but no cell has run it."""
    return (run for run in reversed(runs) if run.record.parent is None)


@lru_cache(maxsize=2000)
def _words(source: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\b[^\W\d]\w*", re.sub("#.*", "", source)))


def _root() -> Path:
    return Path.cwd() / LOG_ROOT


def _has_stored_runs(folder: Path) -> bool:
    return any(any(folder.glob(f"{inner}nbcluster-*/{RECORD}")) for inner in ("", "*/"))


def _by_age(runs: Iterable[AnyFound]) -> list[AnyFound]:
    return sorted(runs, key=lambda r: r.record.resumed if isinstance(r, Stored) else r.updated)
