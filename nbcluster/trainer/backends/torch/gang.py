"""The ranks of a run, and keeping their collectives in step.

Gloo and NCCL pair collectives by order alone. Unlike ones hang, crash, or mix their data. So
before a collective that the cell calls, the ranks meet in a group of our own and compare notes.
"""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nbcluster.protocol.errors import ClusterError

EPOCH_END = "nbcluster.epochs"
# The key of a collective that PyTorch enters by itself, as in a backward pass.
_NATIVE = -1
_FOR_EVER = timedelta(days=36500)
_NOTE_BYTES, _MOST_VALUES = 96, 3


class RanksDiverged(ClusterError):  # noqa: N818 (the scheduler reports it under this name too)
    # The rank that strayed has the line that the user needs to see.
    is_echo = False


class Gang:
    def __init__(self, rank: int, ranks: int, device: Any, store: Any, own_group: Any) -> None:
        self.rank, self.ranks, self.device = rank, ranks, device
        self.own_group = own_group
        self.has_diverged = False
        # Sends and receives, which the default group counts though only two ranks take part.
        self.messages = 0
        self.after_epoch: Callable[[], None] = lambda: None
        self._store = store
        devices = dict.fromkeys([torch.device("cpu"), device])
        self._backends = [dist.group.WORLD._get_backend(kind) for kind in devices]
        # Meetings so far, the collectives that came before the latest, and its key.
        self._latest = (0, 0, _NATIVE)
        self._is_meeting = False
        self._last_seen = self._announced = (0, 0)

    def device_names(self) -> list[str]:
        return [f"GPU:{self.device.index}" if self.device.type == "cuda" else "CPU:0"]

    def broadcast(self, values: list[float]) -> list[float]:
        values = self.meet(EPOCH_END, values)
        self.after_epoch()
        return values

    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        """With no purpose, the ranks must just have met."""
        if purpose:
            self.meet(purpose)
        total = np.array(values)
        self.own_group.allreduce([torch.from_numpy(total)]).wait()
        return total

    def collectives(self) -> int:
        """Entered in the default group, by the cell or by PyTorch."""
        return self.operations() - self.messages

    def operations(self) -> int:
        return sum(backend._get_sequence_number_for_group() for backend in self._backends)

    def meet(self, purpose: str, values: Sequence[float] = ()) -> list[float]:
        """Wait until all ranks have come for the same purpose, and return rank 0's values."""
        return self._exchange(purpose, values)[0]

    def agrees(self, purpose: str, value: int) -> bool:
        return len({row[0] for row in self._exchange(purpose, [value])}) == 1

    def any(self, purpose: str, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has it set."""
        rows = self._exchange(purpose, [sum(1 << bit for bit, flag in enumerate(flags) if flag)])
        return [any(int(row[0]) >> bit & 1 for row in rows) for bit in range(len(flags))]

    def _exchange(self, purpose: str, values: Sequence[float]) -> list[list[float]]:
        if self.ranks == 1:
            return [list(values)]
        count, note = self.collectives(), purpose.encode()[:_NOTE_BYTES]
        self._latest = (self._latest[0] + 1, count, zlib.crc32(note))
        padding = [0.0] * (_MOST_VALUES - len(values))
        numbers = [count, *values, *padding, *note.ljust(_NOTE_BYTES)]
        mine = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        table = mine.new_empty(self.ranks, len(mine))
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = _FOR_EVER
        self._is_meeting = True
        try:
            self.own_group.allgather([list(table)], [mine], options).wait()
        finally:
            self._is_meeting = False
        rows = table.tolist()
        for rank, (their_count, *rest) in enumerate(rows):
            theirs = bytes(map(int, rest[_MOST_VALUES:])).rstrip()
            if (their_count, theirs) != (count, note.rstrip()):
                raise self._diverged(purpose, rank, theirs.decode(), int(their_count) - count)
        return [row[1 : 1 + len(values)] for row in rows]

    def tally(self) -> int | None:
        if self.has_diverged:
            return None
        return self._latest[0] + self.collectives() if self.ranks > 1 else 0

    def last_collective(self) -> tuple[int, int]:
        """For the watch, which asks once a second from its own thread."""
        if self.ranks == 1:
            return 0, _NATIVE
        (meetings, before, key), count = self._latest, self.collectives()
        is_stalled, self._last_seen = self._last_seen == (meetings, count), (meetings, count)
        if is_stalled:
            # The store's host may have gone, which the scheduler sees by itself.
            with contextlib.suppress(dist.DistError):
                count = self._compare_stalls(meetings, count)
        return meetings + count, key if count == before else _NATIVE

    def _compare_stalls(self, meetings: int, count: int) -> int:
        """A backward pass enters several collectives at once. If others wait at a meeting, the
        one that counts is the first that they did not enter."""
        if self._is_meeting:
            if self._announced != (meetings, count):
                self._announced = (meetings, count)
                self._store.set(f"waiting/{meetings}", str(count))
        elif self._store.check([key := f"waiting/{meetings + 1}"]):
            return min(count, int(self._store.get(key)) + 1)
        return count

    def _diverged(self, purpose: str, rank: int, theirs: str, lead: int) -> RanksDiverged:
        self.has_diverged = True
        how = f"is at {theirs}" if theirs != EPOCH_END else "has gone on to the end of the epoch"
        if theirs == purpose:
            how = f"has entered {abs(lead)} {'more' if lead > 0 else 'fewer'} collectives before it"
        error = RanksDiverged(
            f"this line needs all ranks at {purpose}, but rank {rank} {how}. Every rank must enter "
            "the same collectives and backward passes: move the call out of any condition on the "
            "rank, the time or the machine."
        )
        error.is_echo = purpose == EPOCH_END != theirs
        return error
