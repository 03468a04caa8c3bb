"""Libraries that a cell uses only for its input or its summaries, and may import at any point."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import keras
import wrapt

from nbcluster.shipping.random_state import apply_waiting
from nbcluster.trainer.backend import Cell, Context
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.seeds import TorchSeed
from nbcluster.trainer.event_writers import EventWriters


class Guests:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._exits: contextlib.ExitStack | None = None
        self.torch, self.writers = TorchSeed(), EventWriters(context)
        # A `tf_io.guest.Guest`, once it has been imported.
        self.tensorflow: Any = None

    def install(self) -> None:
        self.writers.install()
        override(keras.callbacks.TensorBoard, "set_model", self._note_folders)
        wrapt.register_post_import_hook(self._admit_tensorflow, "tensorflow")

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        self.torch.seed(cell.spec.seed)
        with self.writers.streaming(), contextlib.ExitStack() as self._exits:
            if self.tensorflow:
                self._exits.enter_context(self.tensorflow.scope(cell))
            yield

    def _admit_tensorflow(self, module: Any) -> None:
        self.tensorflow = import_module("nbcluster.trainer.tf_io.guest").Guest()
        if self._exits and (cell := self._context.running):
            self._exits.enter_context(self.tensorflow.scope(cell))
            apply_waiting("tensorflow")

    def _note_folders(self, original: Any, callback: Any, model: Any) -> None:
        if find_spec("tensorflow"):
            # The callback would import it while making its first writer, too late for us.
            import_module("tensorflow")
        original(callback, model)
        self.writers.of_callbacks |= {callback._train_dir, callback._val_dir}
