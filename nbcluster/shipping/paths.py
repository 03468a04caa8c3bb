"""Finding the files that a cell names by a relative path."""

import ast
import glob
import inspect
import os
import posixpath
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from tokenize import TokenError
from types import FunctionType
from typing import Any

import numpy as np

from nbcluster.protocol.spec import STORED_RUN

_LONGEST_PATH = 4096
_DEEPEST = 5
# Never part of a folder's data.
_CLUTTER = {".git", ".ipynb_checkpoints", "__pycache__", ".venv", "node_modules"}
# How the folders begin that hold a run's files while they arrive.
DRAFTS = ".nbcluster-"


def patterns_in(tree: ast.AST) -> set[str]:
    """A glob pattern for each f-string: f"part-{i}.csv" may name any of part-*.csv."""
    return {
        "".join(
            glob.escape(str(part.value)) if isinstance(part, ast.Constant) else "*"
            for part in node.values
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.JoinedStr)
    }


def patterns_in_function(function: FunctionType) -> set[str]:
    try:
        return patterns_in(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    except (OSError, SyntaxError, TokenError):
        # It has no source, or is a lambda in the middle of a statement.
        return set()


def strings_in(value: Any, depth: int = _DEEPEST) -> Iterator[str]:
    """The strings in a value of the user's: a path, a list or column of them, or settings."""
    if isinstance(value, str):
        yield value
    elif depth:
        for part in _parts(value):
            if not isinstance(part, int | float):
                yield from strings_in(part, depth - 1)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.kind in "OUT" else ()
    if pandas := sys.modules.get("pandas"):
        if isinstance(value, pandas.DataFrame):
            return [column for _, column in value.items()]
        if isinstance(value, pandas.Series):
            return value.tolist() if value.dtype.kind == "O" else ()
    if (tuner := sys.modules.get("keras_tuner")) and isinstance(value, tuner.Tuner):
        # Not `project_dir`, which makes the folder.
        return [os.path.join(value.directory, value.project_name)]
    owner = value if isinstance(value, type) else type(value)
    is_settings = owner.__module__ == "__main__" or owner.__name__.endswith("Namespace")
    attributes = getattr(value, "__dict__", {}) if is_settings else {}
    return [part for name, part in attributes.items() if not name.startswith("__")]


def named_paths(strings: Iterable[str], folder: Path) -> tuple[set[str], set[str]]:
    """What the strings name that exists, and the folders in which they may name a new file."""
    here = {*map(os.path.normcase, os.listdir(folder)), os.pardir}
    found, parents = set(), set()
    for text in strings:
        if len(text) > _LONGEST_PATH or "\0" in text or "\n" in text or is_anchored(text):
            continue
        # "." and "*" are far more often text than a wish to send the whole folder.
        if not re.search(r"\w", text):
            continue
        path = os.path.normpath(re.sub(r"\{[^{}]*\}|%0?\d*[ds]", "*", text))
        first = _first_part(path)
        if _first_part(os.path.normpath(text)) in here and os.path.exists(folder / text):
            found.add(os.path.normpath(text))
        elif (first in here or f"{first}.index" in here) and os.path.isfile(
            folder / f"{text}.index"
        ):
            # TensorFlow names a checkpoint by the start of its files' names.
            found.update(glob.glob(f"{glob.escape(os.path.normpath(text))}.*", root_dir=folder))
        elif first in here or glob.has_magic(first):
            if glob.has_magic(path) and _is_specific(on_worker(path)):
                found.update(glob.glob(path, root_dir=folder, recursive=True))
            if os.path.isdir(folder / (parent := os.path.dirname(path))) and parent:
                parents.add(parent)
    return found, parents


def numbered_log_folders(folder: Path) -> list[str]:
    """Lightning numbers a run by the folders that it finds, and must not take an earlier run's."""
    return glob.glob(os.path.join("lightning_logs", "version_*"), root_dir=folder)


def on_worker(path: str) -> str:
    """Paths travel with forward slashes, whatever the notebook's system."""
    return path.replace(os.sep, "/")


def is_anchored(text: str) -> bool:
    """Absolute, or on Windows from a drive or its root, as are D:data and /data."""
    return text.startswith(("/", os.sep)) or bool(os.path.splitdrive(text)[0])


def backslashed(strings: Iterable[str], named: set[str]) -> dict[str, str]:
    """Those of `named` that a Windows notebook spells with backslashes, by that spelling.

    To Linux a backslash is a letter like any other, so a copy under that very name is found.
    """
    spelled = (text for text in strings if os.sep != "/" and os.sep in text)
    paths = {posixpath.normpath(text): os.path.normpath(text) for text in spelled}
    return {spelling: path for spelling, path in paths.items() if path in named}


def _first_part(path: str) -> str:
    return os.path.normcase(path.partition(os.sep)[0])


def _is_specific(pattern: str) -> bool:
    """Whether it looks like a path, and not like a message such as f"{n}s"."""
    return bool(re.search(r"\.[A-Za-z]\w*$|\w/", pattern) or re.search(r"\w{3}\W?\*$", pattern))


def files_under(path: str, folder: Path, excluded: Path) -> Iterator[str]:
    """`path` and all that is below it, as paths from `folder`."""
    yield path
    visited = set()
    for parent, folders, names in os.walk(folder / path, followlinks=True):
        visited.add(real := os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if name not in _CLUTTER
            and not name.startswith(DRAFTS)
            and not STORED_RUN.fullmatch(name)
            and Path(parent, name) != excluded
            and os.path.realpath(os.path.join(real, name)) not in visited
        ]
        inner = PurePath(parent).relative_to(folder / path)
        yield from (os.path.normpath(path / inner / name) for name in (*folders, *names))
