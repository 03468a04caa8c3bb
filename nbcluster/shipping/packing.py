"""Pickling several values into one parcel, so that what they share stays shared."""

import importlib
import io
import linecache
import pickle
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PosixPath, PurePath, WindowsPath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.spec import Blob, Parcel
from nbcluster.shipping import bytecode, functions, kinds, paths, stable_names
from nbcluster.shipping.functions import Reduction

# Smaller buffers cost less inside the stream than as blobs of their own.
SMALLEST_BLOB = 64 * 1024
NAMESPACE = "namespace"


@dataclass
class Preamble:
    """What the receiver sets up before it unpickles the values."""

    sources: dict[str, str] = field(default_factory=dict)
    submodules: set[str] = field(default_factory=set)


class _StandIn(bytearray):
    blob: Blob


def stored_buffer(blob: Blob) -> pickle.PickleBuffer:
    """It is unpickled as the bytes of a blob that is stored already, perhaps by another rank."""
    stand_in = _StandIn(blob.digest.encode())
    stand_in.blob = blob
    return pickle.PickleBuffer(stand_in)


class Reducer(cloudpickle.Pickler):
    """Pickles by `kinds`, and refers to the namespace and to `known` objects by number."""

    def __init__(
        self,
        file: Any,
        namespace: Mapping[str, Any],
        known: Mapping[int, int],
        buffer_callback: Callable[[pickle.PickleBuffer], bool],
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.namespace = namespace
        self.known = known

    def persistent_id(self, value: object) -> int | str | None:
        if value is self.namespace:
            return NAMESPACE
        key = self.known.get(id(value))
        return stable_names.name_of(value) if key is None else key

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return functions.reduce_code(value)
        if functions.is_kernels_prompt(value):
            return functions.reduce_prompt(value)
        if isinstance(value, CellType):
            return functions.reduce_cell(value)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            # A lazy loader, such as `from tensorflow import keras` gives.
            return importlib.import_module, (value.__name__,)
        if type(value) in (PosixPath, WindowsPath):
            # Neither can be made on the other's system.
            return Path, (value.as_posix(),)
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            # Only a contiguous array gives up its buffer.
            return np.ascontiguousarray(value).__reduce_ex__(5)
        return self.reduce_by_kind(value)

    def reduce_by_kind(self, value: Any) -> Any:
        if reduce := kinds.kind_of(value).reduce:
            return reduce(value)
        return super().reducer_override(value)


class Packer(Reducer):
    """Collects records, and notes what their values need on the other side."""

    def __init__(
        self,
        namespace: Mapping[str, Any],
        known: Mapping[int, int] | None = None,
        keras_backend: str | None = None,
    ) -> None:
        """`keras_backend` is the receiver's, if it may differ."""
        keras = sys.modules.get("keras")
        self._changes_backend = bool(keras and keras_backend not in (None, keras.backend.backend()))
        self._stream = io.BytesIO()
        self._buffers: list[memoryview] = []
        super().__init__(self._stream, namespace, known or {}, self._take_buffer)
        self._unfilled: deque[object] = deque()
        self._preamble = Preamble()
        self.anchors: dict[int, object] = {}
        # Globals read by the functions met, each with the function that reads it.
        self.globals_read: dict[str, str] = {}
        self.attributes_read: set[str] = set()
        self.code_names: set[str] = set()
        self.modules: set[str] = set()
        self.strings: set[str] = set()
        self.weight_bytes = 0
        self.sends_settings = True

    @property
    def size(self) -> int:
        return self._stream.tell() + sum(buffer.nbytes for buffer in self._buffers)

    def add(self, *record: object) -> None:
        self.dump(record)
        while self._unfilled:
            shell = self._unfilled.popleft()
            contents = kinds.kind_of(shell).contents
            assert contents is not None
            self.dump(("fill", shell, contents(shell)))

    def anchor(self, value: object) -> None:
        if kinds.kind_of_anchor(value).contents:
            self.anchors[id(value)] = value

    def note_code(self, code: CodeType, reader: str) -> None:
        """Note what code that runs in the namespace refers to."""
        self.strings |= bytecode.strings(code)
        self.modules |= bytecode.imported_modules(code)
        self.code_names |= bytecode.names(code)
        for name, *attributes in bytecode.global_paths(code):
            self.globals_read.setdefault(name, reader)
            self.attributes_read.update([name, *attributes])
            root = self.namespace.get(name)
            if isinstance(root, ModuleType):
                # `import sklearn.metrics` binds only `sklearn`, but loads more.
                dotted = root.__name__
                for attribute in attributes:
                    if (dotted := f"{dotted}.{attribute}") in sys.modules:
                        self._preamble.submodules.add(dotted)

    def seal(self, store: Callable[[Bytes], Blob]) -> Parcel:
        self.dump(("end",))
        settings = kinds.settings() if self.sends_settings else {}
        head = pickle.dumps((self._preamble.sources, sorted(self._preamble.submodules), settings))
        stream = store(head + self._stream.getbuffer())
        return Parcel(
            stream, [b.obj.blob if isinstance(b.obj, _StandIn) else store(b) for b in self._buffers]
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, CodeType):
            self._note_source(value.co_filename)
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, PurePath):
            self.strings.add(value.as_posix() if isinstance(value, Path) else str(value))
        elif isinstance(value, type):
            self.modules.add(value.__module__)
            self.anchor(value)
        if self._changes_backend and (as_file := self._reduce_to_file(value)):
            return as_file
        kind = kinds.kind_of(value)
        if kind.contents:
            self.anchors[id(value)] = value
        if kind.deferred:
            self._unfilled.append(value)
        if kind.strings:
            self.strings.update(kind.strings(value))
        if kind.weight_bytes:
            self.weight_bytes += kind.weight_bytes(value)
        return super().reducer_override(value)

    def _reduce_to_file(self, value: Any) -> Reduction | None:
        files = importlib.import_module("nbcluster.shipping.kinds.keras_files")
        reduction: Reduction | None = files.reduce(value, self.namespace)
        self.weight_bytes += len(reduction[1][0]) if reduction else 0
        return reduction

    def _reduce_function(self, function: FunctionType) -> Reduction:
        if function.__globals__ is self.namespace:
            self.anchor(function)
            self.note_code(function.__code__, function.__qualname__)
            self.strings |= paths.patterns_in_function(function)
            return functions.reduce_function(function, self.namespace)
        self.modules.add(function.__module__ or "")
        if functions.is_importable(function):
            return NotImplemented  # type: ignore[no-any-return]
        if home := functions.home_module(function):
            self.modules.add(home)
            return functions.reduce_function(function, functions.ModuleGlobals(home))
        self.strings |= bytecode.strings(function.__code__)
        reduction: Reduction = super().reducer_override(function)
        return reduction

    def _note_source(self, filename: str) -> None:
        if filename not in self._preamble.sources and not filename.startswith(_INSTALLED):
            self._preamble.sources[filename] = "".join(linecache.getlines(filename))

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if is_apart := view.nbytes >= SMALLEST_BLOB or isinstance(view.obj, _StandIn):
            self._buffers.append(view)
        return not is_apart


_INSTALLED = (sys.prefix, sys.base_prefix)


def numbered(values: Sequence[object]) -> dict[int, int]:
    return {id(value): index for index, value in enumerate(values)}
