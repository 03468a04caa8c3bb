"""Streaming what a cell writes with PyTorch's or tensorboardX's `SummaryWriter`.

Only rank 0 writes it."""

import contextlib
import re
import socket
from collections.abc import Iterator
from typing import Any

import wrapt

from nbcluster.trainer.backend import Context
from nbcluster.trainer.core.series import FolderNames, is_keras_log

# A writer's default folder has the time and the host in its name, which a later pass would not.
_DEFAULT_FOLDER = re.compile(rf"^runs/\w+\d\d_\d\d-\d\d-\d\d_{re.escape(socket.gethostname())}")


class EventWriters:
    def __init__(self, context: Context) -> None:
        self._context, self.folders = context, FolderNames()
        self.writers: list[Any] = []
        # The folders of Keras's TensorBoard callback.
        self.of_callbacks: set[str] = set()

    def install(self) -> None:
        for library in ("torch.utils.tensorboard", "tensorboardX"):
            wrapt.register_post_import_hook(self._replace_writer, f"{library}.writer")

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        self.writers, self.folders, self.of_callbacks = [], FolderNames(), set()
        try:
            yield
        finally:
            # So that their files go home whole, and their threads end.
            for writer in self.writers:
                writer.close()

    def flush(self) -> None:
        for writer in self.writers:
            writer.flush()

    def _replace_writer(self, module: Any) -> None:
        stock, streams, context = module.EventFileWriter, self, self._context

        class EventFileWriter:
            def __init__(self, logdir: str, *options: Any) -> None:
                self._logdir, self._options = logdir, options
                self._file: Any = None
                self.reopen()

            def get_logdir(self) -> str:
                return self._logdir

            def reopen(self) -> None:
                if self._file is None and context.cell.order.rank == 0:
                    self._file = stock(self._logdir, *self._options)
                    streams.writers.append(self)
                    self._open_writers = context.cell.files.open_writers
                    self._open_writers.add(self)

            def add_event(self, event: Any) -> None:
                self.reopen()
                if self._file:
                    self._file.add_event(event)
                    folder = streams.folders.of(_DEFAULT_FOLDER.sub("runs", self._logdir))
                    for tag, value in _scalars(event):
                        if self._logdir not in streams.of_callbacks or not is_keras_log(tag):
                            context.cell.outbox.scalar(folder, tag, event.step, value)
                    for value in event.summary.value:
                        context.cell.outbox.media(folder, event.step, value)

            def flush(self) -> None:
                if self._file:
                    self._file.flush()

            def close(self) -> None:
                file, self._file = self._file, None
                if file:
                    file.close()
                    self._open_writers.discard(self)

        module.EventFileWriter = EventFileWriter


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif value.metadata.plugin_data.plugin_name == "scalars":
            yield value.tag, (value.tensor.float_val or value.tensor.double_val)[0]
