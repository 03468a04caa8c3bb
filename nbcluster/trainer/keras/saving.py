"""Keras's own writes.

It has no chief, so the ranks would race for an absolute path or URL, which all may share. For
relative paths each rank has its own folder, which lacks what a callback writes on rank 0 alone.
"""

import contextlib
import fcntl
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import keras

from nbcluster.incell import rank, world_size
from nbcluster.keras_compat import Trainer, file_utils
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.keras.seam import Seam


def install(seam: Seam) -> None:
    override(Trainer, "fit", partial(_share_files, seam))
    for function in (keras.saving.save_model, keras.saving.save_weights):
        override_everywhere(function, _save)
    override_everywhere(file_utils.makedirs, _make_folder)
    override_everywhere(keras.utils.get_file, _download)
    override(keras.callbacks.CSVLogger, "on_train_begin", _open_csv)
    override(keras.callbacks.BackupAndRestore, "on_train_begin", _own_backup)


def _share_files(seam: Seam, original: Any, *args: Any, **kwargs: Any) -> Any:
    history = original(*args, **kwargs)
    seam.cell.files.share("the end of fit")
    return history


def _is_shared(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike)
    return (
        is_path
        and world_size() > 1
        and (os.path.isabs(path) or bool(file_utils.is_remote_path(path)))
    )


def _save(original: Any, model: Any, filepath: Any, overwrite: bool = True, **options: Any) -> Any:
    if not _is_shared(filepath) or not overwrite or options.get("zipped") is False:
        return original(model, filepath, overwrite, **options)
    if file_utils.is_remote_path(filepath):
        return original(model, filepath, overwrite, **options) if rank() == 0 else None
    # Every rank writes, since the disk may be its own, and renames, since it may not be.
    target = Path(filepath)
    with tempfile.TemporaryDirectory(prefix=".nbcluster-", dir=target.parent) as folder:
        result = original(model, Path(folder, target.name), overwrite, **options)
        for written in Path(folder).iterdir():
            written.replace(target.parent / written.name)
    return result


def _make_folder(original: Any, path: Any) -> None:
    """Keras looks first and then makes it, by which time another rank may have."""
    with contextlib.suppress(FileExistsError):
        original(path)


def _open_csv(original: Any, logger: Any, logs: Any = None) -> None:
    filename = logger.filename
    if rank() and _is_shared(filename):
        logger.filename = os.devnull
    try:
        original(logger, logs)
    finally:
        logger.filename = filename


def _own_backup(original: Any, callback: Any, logs: Any = None) -> None:
    """Each rank restores from, and in the end deletes, a folder of its own."""
    folder, suffix = str(callback.backup_dir).rstrip("/"), f"-rank{rank()}"
    if rank() and _is_shared(folder) and not folder.endswith(suffix):
        for name, value in list(vars(callback).items()):
            if isinstance(value, str) and value.startswith(folder):
                setattr(callback, name, value.replace(folder, folder + suffix, 1))
    original(callback, logs)


def _download(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras downloads straight into its cache, which the ranks of one machine share."""
    lock = Path(tempfile.gettempdir(), f"nbcluster-downloads-{os.getuid()}.lock")
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return original(*args, **kwargs)
