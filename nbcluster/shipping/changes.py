"""Noticing which inputs a cell changed in place."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from nbcluster.shipping import kinds
from nbcluster.shipping.packing import Reducer, numbered


class _Fingerprinter(Reducer):
    """Hashes one anchor's contents. Other anchors, and code, count by identity alone."""

    def __init__(self, namespace: Mapping[str, Any], known: Mapping[int, int]) -> None:
        self.hash = xxhash.xxh3_128()
        self.reached: set[int] = set()
        super().__init__(_Sink(self.hash), namespace, known, self._hash_buffer)

    def _hash_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        self.hash.update(buffer.raw())
        return False

    def persistent_id(self, value: object) -> int | str | None:
        key = super().persistent_id(value)
        if isinstance(key, int):
            self.reached.add(key)
        elif isinstance(value, FunctionType | type | ModuleType):
            return f"at {id(value)}"
        elif type(value) is str:
            # Pickle tells equal strings apart by identity, which can change on its own.
            self.hash.update(value.encode(errors="surrogatepass"))
            return len(value)
        return key


class _Sink:
    def __init__(self, digest: xxhash.xxh3_128) -> None:
        self.write = digest.update


class ChangeWatch:
    """Compares each anchor before and after the cell, within the one process."""

    def __init__(
        self, anchors: Sequence[object], namespace: Mapping[str, Any], ignored: Iterable[object]
    ) -> None:
        self._ignored = set(map(id, ignored))
        self.anchors = anchors
        self.known = numbered(anchors)
        self._namespace = namespace
        self._reaches: dict[int, set[int]] = {}
        self.settings_before = kinds.settings()
        self._before = [self._fingerprint(index) for index in range(len(anchors))]

    def changed(self) -> list[int]:
        return [i for i, before in enumerate(self._before) if self._fingerprint(i) != before]

    def reachable(self, value: object) -> set[int]:
        """The anchors inside a named value, itself included."""
        found: set[int] = set()
        todo = [self.known[id(value)]] if id(value) in self.known else []
        while todo:
            if (index := todo.pop()) not in found:
                found.add(index)
                todo += self._reaches[index]
        return found

    def _fingerprint(self, index: int) -> bytes | None:
        anchor = self.anchors[index]
        fingerprinter = _Fingerprinter(self._namespace, self.known)
        self._reaches[index] = fingerprinter.reached
        contents = None if id(anchor) in self._ignored else kinds.kind_of_anchor(anchor).contents
        try:
            fingerprinter.dump(contents(anchor) if contents else None)
        except Exception:
            # It now holds something that cannot travel: a change, which is reported later.
            return None
        return fingerprinter.hash.digest()
