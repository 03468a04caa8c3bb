"""Finding what a training loop has changed, saving it, and putting it back in a later pass.

Both passes walk the cell's variables as the loop begins, and name each object by the way to
it. So a restored list is still the list that a callback holds, and untouched data is not saved.
"""

import contextlib
import ctypes
import io
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
import xxhash

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.spec import Blob, Parcel
from nbcluster.shipping import kinds
from nbcluster.shipping.packing import Packer, Reducer
from nbcluster.shipping.results import is_machinery
from nbcluster.shipping.unpacking import Unpacker, refill, settle
from nbcluster.trainer.core.tracebacks import is_the_users

Way = tuple[str | int, ...]
# A holder's state is the framework's to save. So is a source's, such as a data set's, though one
# that the loop makes is left out. A scope's attributes are followed one by one, or only those that
# are scalars. What is inert is neither saved nor looked into.
Role = Literal["holder", "source", "scope", "scalars", "inert"]

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 20_000, 1000, 6
# Larger values are compared by a sample.
_WHOLE_BUFFER, _WHOLE_STREAM, _SAMPLES = 2**25, 2**23, 2**16
_ABSENT = object()
# Each epoch makes its own.
_IS_DISPOSABLE = re.compile("Tape|tqdm|_io\\.|Progbar")


class OtherWeightsError(Exception):
    """What a checkpoint left out, since the cell makes it, is not as it was."""


class Outline(TypedDict):
    """A model or an optimizer, as far as its user would say that it has changed."""

    # Such as "Dense (relu) with weights (64, 32), (32,)". A checkpoint fits only the same.
    parts: list[str]
    # Such as a dropout rate. A checkpoint puts its own in their place.
    settings: dict[str, float]
    # Such as a momentum. The cell's apply from the checkpoint on.
    options: dict[str, float]


@dataclass
class Scalars:
    """As a holder's part: those of an object inside it, which are saved if the loop changes any."""

    owner: object
    without: Collection[str] = ()

    def read(self) -> dict[str, Any]:
        return {name: x for name, x in _scalars(self.owner).items() if name not in self.without}


class CheckpointState(Protocol):
    """A framework's part in checkpoints."""

    def role(self, value: object) -> Role | None: ...

    def parts(self, holder: Any) -> Iterable[tuple[str, object]]:
        """What a holder's state covers, and other values may refer to, such as its parameters."""

    def save(self, holders: Mapping[Way, Any]) -> object:
        """Their state, and that of the framework's random generators, as plain data and arrays."""

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        """False if a holder cannot take its state until it has been used once. `spared` has the
        ids of what the loop has wound forward by itself."""

    def models_in(self, state: object) -> list[object]: ...

    def for_the_user(self, trained: object) -> object:
        """What `run.checkpoint()` gives of a loop's model or state."""

    def outline(self, holder: Any) -> Outline | None:
        """None if it is neither a model nor an optimizer, or has yet to be built."""

    def export(self, model: Any, stem: Path) -> Path | None:
        """Write its weights so that the framework alone can open them. The suffix is added."""


@dataclass
class _Scope:
    read: Callable[[], Mapping[str, Any]]
    bind: Callable[[str, Any], None]
    before: dict[str, Any]


class Snapshotter:
    def __init__(
        self,
        checkpoint_state: CheckpointState,
        namespace: dict[str, Any],
        frames: list[FrameType],
        state: object,
    ) -> None:
        self._checkpoint_state, self._namespace = checkpoint_state, namespace
        self._objects: dict[Way, Any] = {}
        self._known: dict[int, Any] = {}
        self._names: dict[int, str] = {}
        self._holders: dict[Way, Any] = {}
        self._scopes: dict[Way, _Scope] = {}
        self._watched: list[Way] = []
        self._unsaveable: set[tuple[Way, str | None]] = set()
        # What a checkpoint has put back. A later one must hold it too, even where it is just as
        # this pass found it: another pass may begin with other values.
        self._restored: set[tuple[Way, str | None]] = set()
        # They cannot be wound forward.
        self.iterators: dict[str, object] = {}
        # What the loop has changed, and the latest snapshot lacks.
        self.unsaved: list[str] = []
        self._walk(("state",), state)
        self._enter(("globals",), lambda: namespace, namespace.__setitem__)
        for depth, frame in enumerate(frames):
            self._enter(("locals", depth), *_locals_of(frame))
        self._prints = {way: self._fingerprint(self._objects[way]) for way in self._watched}

    def pack(self, store: Callable[[Bytes], Blob]) -> Parcel:
        self._flush_files()
        changed = [
            way
            for way in self._watched
            if (way, None) in self._restored
            or self._fingerprint(self._objects[way]) != self._prints[way]
        ]
        # These can only be saved as new objects.
        replaced = {
            id(self._objects[w])
            for w in changed
            if not kinds.kind_of_anchor(self._objects[w]).refill
        }
        known = {key: way for key, way in self._known.items() if key not in replaced}
        changes = list(self._changes(changed, replaced))
        self._unsaveable |= {(way, name) for way, name, value in changes if self._is_live(value)}
        while True:
            packer = Packer(self._namespace, known)
            packer.sends_settings = False
            if self._add_all(packer, changes):
                break
        self.unsaved = self._labels_of_unsaved(changes)
        packer.add("holders", self._checkpoint_state.save(self._holders))
        return packer.seal(store)

    def restore(
        self, parcel: Parcel, open_blob: Callable[[Blob], Bytes], spared: Collection[int]
    ) -> bool:
        """False if the holders were not ready, and the rest is untouched."""
        unpacker = Unpacker(parcel, open_blob, self._namespace, self._objects)
        *changes, (_, saved) = unpacker.records()
        if not self._checkpoint_state.load(self._holders, saved, spared):
            return False
        self._flush_files()
        for _, way, name, value in changes:
            self._restored.add((way, name))
            if name is None and way in self._objects:
                refill(self._objects[way], value)
            elif way in self._scopes:
                self._scopes[way].bind(name, value)
        settle(unpacker.filled)
        return True

    def outlines(self) -> dict[Way, tuple[str, Outline]]:
        """Each with the name that the cell has for it."""
        found = {way: self._checkpoint_state.outline(each) for way, each in self._holders.items()}
        return {
            way: (f"`{name}`" if (name := self.name_of(self._holders[way])) else "the model", each)
            for way, each in found.items()
            if each
        }

    def name_of(self, value: object) -> str | None:
        """A variable's, before that of an attribute which also holds it."""
        names = self._scopes[("globals",)].before.items()
        own = (name for name, each in names if each is value and not is_machinery(name))
        return next(own, self._names.get(id(value)))

    def _changes(self, changed: list[Way], replaced: set[int]) -> Iterator[tuple[Way, Any, Any]]:
        for way in changed:
            if id(value := self._objects[way]) not in replaced:
                yield way, None, _contents(value)
        for way, scope in self._scopes.items():
            for name, value in list(scope.read().items()):
                old = scope.before.get(name, _ABSENT)
                is_same = value is old and id(value) not in replaced
                if (not is_same or (way, name) in self._restored) and not is_machinery(name):
                    yield way, name, value

    def _is_live(self, value: object) -> bool:
        return id(value) not in self._known and self._checkpoint_state.role(value) in (
            "inert",
            "source",
        )

    def _labels_of_unsaved(self, changes: list[tuple[Way, Any, Any]]) -> list[str]:
        """A name that the loop has made is missing in a later pass, which shows by itself."""
        labels = []
        for way, name in {(way, name) for way, name, _ in changes} & self._unsaveable:
            old = self._objects[way] if name is None else self._scopes[way].before.get(name)
            if old is not None and not _IS_DISPOSABLE.search(repr(type(old))):
                labels.append(name or self._names.get(id(old), "state"))
        for way, holder in self._holders.items():
            for key, part in self._checkpoint_state.parts(holder):
                if self._objects.get((*way, "part", key), part) is not part:
                    labels.append(f"{self._names.get(id(holder), 'state')}.{key}")
        return sorted(labels)

    def _add_all(self, packer: Packer, changes: list[tuple[Way, Any, Any]]) -> bool:
        for way, name, value in changes:
            if (way, name) not in self._unsaveable:
                try:
                    packer.add("change", way, name, value)
                except Exception:
                    # Such as a tape or a progress bar, which each epoch makes anew.
                    self._unsaveable.add((way, name))
                    return False
        return True

    def _enter(self, way: Way, read: Callable[[], Mapping[str, Any]], bind: Any) -> None:
        self._scopes[way] = scope = _Scope(read, bind, dict(read()))
        for name in sorted(scope.before):
            if not is_machinery(name):
                self._walk((*way, name), scope.before[name])

    def _walk(self, way: Way, value: Any) -> None:
        if issubclass(type(value), _ATOMS) or value is self._namespace:
            return
        self._objects[way] = value
        role = self._checkpoint_state.role(value) or _role(value)
        if len(way) > 1 and str(way[-1]).isidentifier():
            self._names.setdefault(id(value), name := str(way[-1]))
            if role != "source" and issubclass(type(value), Iterator) and not _is_file(value):
                self.iterators[name] = value
        if id(value) in self._known:
            return
        self._known[id(value)] = way
        if role == "scope" and (len(way) > _DEEPEST or len(self._objects) > _MOST_OBJECTS):
            role = None
        if role in ("holder", "source"):
            self._holders[way] = value
            for key, part in self._checkpoint_state.parts(value):
                if isinstance(part, Scalars):
                    self._enter((*way, "part", key), part.read, vars(part.owner).__setitem__)
                    continue
                self._objects[*way, "part", key] = part
                self._known.setdefault(id(part), (*way, "part", key))
        if role == "scalars" or (role == "holder" and is_the_users_class(type(value))):
            self._enter(way, lambda: _scalars(value), vars(value).__setitem__)
        elif role == "scope":
            self._enter(way, lambda: vars(value), vars(value).__setitem__)
        elif role is None:
            self._watched.append(way)
            self._walk_items(way, value)

    def _walk_items(self, way: Way, value: Any) -> None:
        if not isinstance(value, dict | list | tuple) or len(value) > _MOST_ITEMS:
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int) and len(way) < _DEEPEST:
                is_live = self._checkpoint_state.role(item) is not None
                if is_live or len(self._objects) < _MOST_OBJECTS:
                    self._walk((*way, key), item)

    def _fingerprint(self, value: object) -> bytes:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return fingerprint_of_array(value)
        digest = _Digest()
        # What cannot be pickled, or is long, counts by as much of it as was seen.
        with contextlib.suppress(Exception):
            digest.write(repr(len(value)).encode() if isinstance(value, list | dict | set) else b"")
            if isinstance(value, list) and len(value) > _SAMPLES:
                value = value[:: len(value) // _SAMPLES]
            reducer = _Sampler(digest, self._namespace, self._known, digest.take)
            reducer.dump(_sample(value) if isinstance(value, np.ndarray) else _contents(value))
        return digest.hash.digest()

    def _flush_files(self) -> None:
        for value in self._objects.values():
            if _is_file(value) and not value.closed:
                value.flush()


class _Sampler(Reducer):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.nbytes > _WHOLE_BUFFER:
            return np.asarray, (_sample(value),)
        return super().reducer_override(value)


def fingerprint_of_array(array: np.ndarray) -> bytes:
    """The same in any process. A large array counts by a sample."""
    digest = xxhash.xxh3_128(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(_sample(array)).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _sample(array: np.ndarray) -> np.ndarray:
    """Never a copy of a large one, which may be a file or a view that is larger than memory."""
    if array.nbytes <= _WHOLE_BUFFER:
        return np.asarray(array).view()
    is_fixed = isinstance(array, np.memmap) or not array.flags.writeable
    return np.array(array.shape if is_fixed else array.flat[:: array.size // _SAMPLES | 1])


class _Digest:
    def __init__(self) -> None:
        self.hash, self._length = xxhash.xxh3_128(), 0

    def write(self, data: Bytes) -> None:
        self.hash.update(data)
        self._length += len(data)
        if self._length > _WHOLE_STREAM:
            raise OverflowError

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        stride = view.nbytes // _SAMPLES | 1
        self.hash.update(view if view.nbytes <= _WHOLE_BUFFER else bytes(view[::stride]))
        return False


def _role(value: object) -> Role | None:
    if isinstance(value, type):
        return None if is_the_users_class(value) else "inert"
    if isinstance(value, ModuleType | FunctionType | MethodType | io.IOBase):
        return "inert"
    is_plain = not isinstance(value, dict | list | tuple | set) and hasattr(value, "__dict__")
    return "scope" if is_plain and is_the_users_class(type(value)) else None


def is_the_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ == "__main__" or bool(file and is_the_users(file))


def _is_file(value: object) -> bool:
    return issubclass(type(value), io.IOBase)


def _scalars(value: object) -> dict[str, Any]:
    return {name: part for name, part in vars(value).items() if isinstance(part, _ATOMS)}


def _contents(value: object) -> object:
    contents = kinds.kind_of_anchor(value).contents
    return contents(value) if contents and type(value) is not tuple else None


def _locals_of(frame: FrameType) -> tuple[Any, Any]:
    def bind(name: str, value: object) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            # Until then `f_locals` is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

    return lambda: frame.f_locals, bind
