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


def is_keras_log(tag: str) -> bool:
    """Of the TensorBoard callback's tags, those that the run reports by itself."""
    is_log = tag.startswith(("epoch_", "batch_"))
    return is_log and not tag.startswith("epoch_learning_rate") and "steps_per_s" not in tag
