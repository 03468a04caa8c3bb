"""Naming the series of scalars that a cell writes."""

import os
from pathlib import PurePosixPath


class FolderNames:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def of(self, logdir: str) -> str:
        """The folder's own name, with as much of its path as tells it from the others."""
        path = os.path.normpath(logdir)
        if path not in self._names:
            parts = [part for part in PurePosixPath(path).parts if part not in ("/", os.pardir)]
            names = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
            free = (name for name in names if name not in self._names.values())
            self._names[path] = next(free, "/".join(parts))
        return self._names[path]
