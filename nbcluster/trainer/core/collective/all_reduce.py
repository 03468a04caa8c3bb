"""The sum of an array over the ranks.

Each slice of it has an owner, which gets that slice from all ranks, adds them up and sends the sum
back. That takes two rounds, and no more bytes than a ring. Every number is added in the order of
the ranks, so the result is the same to the bit wherever the ranks are, and however a step's
gradients are divided between collectives.
"""

import select
import threading
import zlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.core.collective.link import Link

# A larger array goes in pieces, which bounds the memory that a sum needs beside it.
PIECE_BYTES = 2**23
# Rounds write to its halves in turn. A rank begins a round only once it has heard, in the round
# before, from all that read its last but one.
SHARED_BYTES = 2 * PIECE_BYTES
# A smaller slice costs more in messages than it saves its owner.
_SLICE_BYTES = 2**15
# TensorFlow takes an array over, without a copy, only if it is aligned like this.
_ALIGNMENT = 64


class AllReduce:
    def __init__(
        self, rank: int = 0, links: Mapping[int, Link] = {}, shared: np.ndarray | None = None
    ) -> None:
        self.rank, self.ranks = rank, len(links) + 1
        self._links, self._shared = links, shared
        self._lock = threading.Lock()
        self._rounds = 0
        # The number of collectives entered, and the latest one's key.
        self.latest = (0, 0)
        self._is_forked = False

    def let_go(self) -> None:
        """In a forked child, which would otherwise hide its parent's end from the other ranks."""
        self._is_forked = True
        for link in self._links.values():
            link.connection.close()

    def sum(self, values: Any, purpose: str = "") -> np.ndarray:
        """Ranks with different purposes, shapes or types do not meet."""
        array = np.asarray(values, order="C")
        if not self._links:
            return array.copy()
        if self._is_forked:
            raise ClusterError(
                "A process that the cell has started cannot reach the other ranks. Call `fit`, "
                "`evaluate` and `predict` from the cell itself."
            )
        key = zlib.crc32(f"{purpose} {array.shape} {array.dtype.str}".encode())
        own, total = array.reshape(-1), _aligned_like(array)
        length = PIECE_BYTES // array.itemsize
        # Half precision may overflow, as it would on a device.
        with self._lock, np.errstate(all="ignore"):
            self.latest = (self.latest[0] + 1, key)
            try:
                for at in range(0, max(len(own), 1), length):
                    self._sum_piece(key, own[at : at + length], total[at : at + length])
            except BaseException:
                # Half a message may be on its way, so no later one could be trusted.
                for link in self._links.values():
                    link.connection.close()
                raise
        return total.reshape(array.shape)

    def _sum_piece(self, key: int, own: np.ndarray, total: np.ndarray) -> None:
        if self.ranks == 2:
            # A swap moves as many bytes in one round.
            other = 1 - self.rank
            np.add(own, self._round(key, {other: own}, {other: total})[other], out=total)
            return
        owners = min(max(own.nbytes // _SLICE_BYTES, 1), self.ranks)
        ends = pairwise(len(own) * owner // owners for owner in range(owners + 1))
        slices = {owner: slice(*end) for owner, end in enumerate(ends)}
        mine = slices.pop(self.rank, None)
        owed = {} if mine is None else dict.fromkeys(self._links, total[mine])
        terms = self._round(key, {to: own[at] for to, at in slices.items()}, owed, apart=True)
        if mine is not None:
            terms[self.rank] = own[mine]
            np.add(terms[0], terms[1], out=total[mine])
            for rank in range(2, self.ranks):
                total[mine] += terms[rank]
        sums = self._round(key, owed, {owner: total[at] for owner, at in slices.items()})
        for owner, at in slices.items():
            total[at] = sums[owner]

    def _round(
        self,
        key: int,
        outgoing: Mapping[int, np.ndarray],
        incoming: Mapping[int, np.ndarray],
        *,
        apart: bool = False,
    ) -> dict[int, np.ndarray]:
        """What comes is like its array in `incoming`, which it may be written to unless `apart`.
        It is valid until the next round."""
        self._send(key, outgoing)
        for rank, array in incoming.items():
            self._links[rank].expect(key, array.nbytes, None if apart else array.view(np.uint8))
        # Each begins with the rank after it, so that not all send to the same one at once.
        others = sorted({*outgoing, *incoming}, key=lambda rank: (rank - self.rank) % self.ranks)
        _complete([self._links[rank] for rank in others])
        return {rank: self._links[rank].take().view(a.dtype) for rank, a in incoming.items()}

    def _send(self, key: int, outgoing: Mapping[int, np.ndarray]) -> None:
        self._rounds += 1
        end, offsets = self._rounds % 2 * PIECE_BYTES, dict[int, int]()
        for rank, array in outgoing.items():
            link, data = self._links[rank], array.view(np.uint8)
            if link.shares and id(array) not in offsets:
                assert self._shared is not None
                offsets[id(array)], end = end, end + len(data)
                self._shared[end - len(data) : end] = data
            link.send(key, data, offsets.get(id(array), 0))


def _complete(links: list[Link]) -> None:
    poller, waiting = select.poll(), dict[int, Link]()
    while True:
        for link in links:
            if events := link.advance():
                poller.register(link.connection, events)
                waiting[link.connection.fileno()] = link
            elif waiting.pop(link.connection.fileno(), None):
                poller.unregister(link.connection)
        if not waiting:
            return
        links = [waiting[descriptor] for descriptor, _ in poller.poll()]


def _aligned_like(array: np.ndarray) -> np.ndarray:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + array.nbytes].view(array.dtype)
