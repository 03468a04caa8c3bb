"""Reading a parcel back into records."""

import importlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.spec import Blob, Parcel
from nbcluster.shipping import kinds, stable_names
from nbcluster.shipping.functions import register_source
from nbcluster.shipping.packing import NAMESPACE

Record = tuple[Any, ...]


class Unpacker(pickle.Unpickler):
    def __init__(
        self,
        parcel: Parcel,
        open_blob: Callable[[Blob], Bytes],
        namespace: dict[str, Any],
        known: Sequence[object] | Mapping[Any, object] = (),
    ) -> None:
        self._stream = io.BytesIO(open_blob(parcel.stream))
        self._namespace = namespace
        self._known = known
        # For the caller to `settle`.
        self.filled: list[object] = []
        self._sources, self._submodules, self.settings = pickle.load(self._stream)
        super().__init__(self._stream, buffers=map(open_blob, parcel.buffers))

    def persistent_load(self, key: Any) -> object:
        if key == NAMESPACE:
            return self._namespace
        return stable_names.find(key) if isinstance(key, str) else self._known[key]

    def records(self) -> list[Record]:
        """Build every value. Objects that were `known` are not touched."""
        for filename, source in self._sources.items():
            register_source(filename, source)
        for module in self._submodules:
            importlib.import_module(module)
        records = []
        while (record := self.load()) != ("end",):
            if record[0] == "fill":
                refill(*record[1:])
                self.filled.append(record[1])
            else:
                records.append(record)
        return records


def apply_settings(settings: dict[str, Any]) -> None:
    """Take over the sender's global settings, such as Keras's dtype policy."""
    for module, values in settings.items():
        importlib.import_module(module).apply_settings(values)


def refill(anchor: object, contents: object) -> None:
    method = kinds.kind_of_anchor(anchor).refill
    assert method is not None
    method(anchor, contents)


def settle(anchors: Sequence[object]) -> None:
    for anchor in anchors:
        if method := kinds.kind_of(anchor).settle:
            method(anchor)
