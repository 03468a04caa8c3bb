"""Streaming what a cell writes with `tf.summary` or the TensorBoard callback.

Writers work as usual, inside graphs too, and rank 0 reads its event files as they grow.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.lib.io import tf_record

from nbcluster.keras_compat import set_tensorboard_writers
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.overrides import override_everywhere
from nbcluster.trainer.core.series import FolderNames, is_keras_log

_create_file_writer = tf.summary.create_file_writer


@dataclass
class _EventFile:
    path: str
    folder: str
    from_callback: bool
    offset: int = 0

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each new `Summary.Value`, with its step."""
        # No further, or a cell that writes faster than we read would hold up all other events.
        if (length := tf.io.gfile.stat(self.path).length) <= self.offset:
            return
        reader = tf_record.tf_record_random_reader(self.path)
        # The end of the file, or a record that is still being written.
        with contextlib.closing(reader), contextlib.suppress(IndexError, tf.errors.DataLossError):
            while self.offset < length:
                record, self.offset = reader.read(self.offset)
                event = tf.compat.v1.Event.FromString(record)
                yield from ((event.step, value) for value in event.summary.value)


class _Tail:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._files: list[_EventFile] = []
        self._folders = FolderNames()

    def writer(
        self, logdir: str, folder: str | None = None, *, from_callback: bool = False, **options: Any
    ) -> Any:
        suffix = f".{uuid.uuid4().hex[:8]}{options.pop('filename_suffix', None) or '.v2'}"
        # With no queue, each value is in the file as soon as it is written.
        writer = _create_file_writer(
            logdir, **options | {"max_queue": 0, "filename_suffix": suffix}
        )
        (name,) = (name for name in tf.io.gfile.listdir(logdir) if name.endswith(suffix))
        path = os.path.join(logdir if "://" in logdir else os.path.abspath(logdir), name)
        folder = self._folders.of(logdir) if folder is None else folder
        self._files.append(_EventFile(path, folder, from_callback))
        return writer

    def poll(self) -> None:
        for file in list(self._files):
            # The cell may have deleted its logs.
            with contextlib.suppress(tf.errors.NotFoundError):
                for step, value in file.values():
                    if value.metadata.plugin_data.plugin_name != "scalars":
                        self._outbox.media(file.folder, step, value)
                    elif not (file.from_callback and is_keras_log(value.tag)):
                        number = float(tf.make_ndarray(value.tensor))
                        self._outbox.scalar(file.folder, value.tag, step, number)


class Summaries:
    def __init__(self) -> None:
        self._tail: _Tail | None = None

    def install(self) -> None:
        override_everywhere(tf.summary.create_file_writer, self._file_writer)
        set_tensorboard_writers(self._callback_writer)

    @contextlib.contextmanager
    def streaming(self, outbox: Outbox, scratch: Path) -> Iterator[None]:
        if outbox.rank != 0:
            with tf.summary.create_noop_writer().as_default(step=0):
                yield
            return
        self._tail = tail = _Tail(outbox)
        outbox.pollers.append(tail.poll)
        # A default writer catches what the cell writes with none of its own.
        shutil.rmtree(scratch / "summaries", ignore_errors=True)
        writer = tail.writer(str(scratch / "summaries"), "")
        try:
            with contextlib.closing(writer), writer.as_default(step=0):
                yield
        finally:
            self._tail = None

    def _file_writer(
        self,
        original: Any,
        logdir: Any,
        max_queue: Any = None,
        flush_millis: Any = None,
        filename_suffix: Any = None,
        name: Any = None,
        **options: Any,
    ) -> Any:
        if self._tail is None:
            # Other ranks would write the same points again, perhaps to the same disk.
            return tf.summary.create_noop_writer()
        path = logdir.numpy() if tf.is_tensor(logdir) else os.fspath(logdir)
        return self._tail.writer(
            tf.compat.as_str(path), filename_suffix=filename_suffix, name=name, **options
        )

    def _callback_writer(self, log_dir: str) -> Any:
        tail = self._tail
        if tail is None:
            return tf.summary.create_noop_writer()
        return tail.writer(log_dir, from_callback=True)
