"""All of `trainer/keras/seam.py` but the steps and the variables."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.backend import Cell, Context
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.core.seeds import seed_python
from nbcluster.trainer.host import batches, sources
from nbcluster.trainer.host.guests import Guests
from nbcluster.trainer.keras.defaults import Defaults
from nbcluster.trainer.keras.seam import Reading, Source


class HostSeam(Context):
    gang: Gang
    batch = staticmethod(batches.batch_of)
    column = staticmethod(batches.column)

    def __init__(self) -> None:
        super().__init__()
        self.guests, self._defaults = Guests(self), Defaults()

    def install(self) -> None:
        hooks.install()
        self.guests.install()

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        self._defaults.restore()
        seed_python(cell.spec.seed)
        with self.guests.scope(cell):
            yield

    def can_take_turns(self, model: Any) -> bool:
        return threading.current_thread() is threading.main_thread()

    def whole_input(self, x: Any) -> Any:
        return x

    def source(self, adapter: Any, reading: Reading) -> Source:
        if type(adapter).__name__ != "TFDatasetAdapter":
            return sources.source_of(adapter, self.gang, reading)
        dataset, guest = adapter.get_tf_dataset(), self.guests.tensorflow
        source: Source = guest.source(dataset, self.cell, self.gang, reading)
        return source

    def begin_pass(self, adapter: Any, *, is_read: bool) -> None:
        """Only on PyTorch does it draw any."""

    def set_mode(self, model: Any, *, training: bool) -> None:
        """Only PyTorch has one."""

    def concatenate(self, outputs: Sequence[Any]) -> Any:
        return None if outputs[0] is None else np.concatenate(outputs)

    def own_variables(self, value: object) -> list[Any] | None:
        return None
