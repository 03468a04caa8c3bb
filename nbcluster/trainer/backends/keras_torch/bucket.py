"""Packing many tensors into one, so that a step needs a single collective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class _Load(NamedTuple):
    values: Sequence[Any]
    factor: float
    arrive: Callable[[list[Any]], object]
    wire: Any


class Bucket:
    """There is a buffer for each dtype on the wire; an ordinary step uses float32 alone."""

    def __init__(self) -> None:
        self.loads: list[_Load] = []

    def add(
        self,
        values: Sequence[Any],
        factor: float,
        arrive: Callable[[list[Any]], object],
        wire: Any = None,
    ) -> None:
        """`arrive` will get the sum, over the ranks, of each value times that rank's `factor`."""
        self.loads.append(_Load(values, factor, arrive, wire))

    def exchange(
        self, room: Callable[[list[Any], Any], Any], add_up: Callable[[Any], Any]
    ) -> list[list[Any]]:
        """Each load's sums, which are views of the summed buffers."""
        wires = [[load.wire or _wire(value.dtype) for value in load.values] for load in self.loads]
        sums = {}
        for wire in dict.fromkeys(wire for each in wires for wire in each):
            groups = [
                [value for value, its in zip(load.values, each, strict=True) if its == wire]
                for load, each in zip(self.loads, wires, strict=True)
            ]
            parts = [value for group in groups for value in group]
            total = add_up(self._fill(room(parts, wire), groups))
            sums[wire] = iter(total.split([part.numel() for part in parts]))
        return [
            [_like(value, next(sums[wire])) for value, wire in zip(load.values, each, strict=True)]
            for load, each in zip(self.loads, wires, strict=True)
        ]

    def _fill(self, buffer: Any, groups: list[list[Any]]) -> Any:
        start = 0
        for load, group in zip(self.loads, groups, strict=True):
            flat = [value.reshape(-1).to(buffer.device) for value in group]
            if load.wire:
                # What fits in half precision once it is weighted may not fit before.
                flat = [(part * load.factor).to(buffer.dtype) for part in flat]
            room = buffer[start : (start := start + sum(map(len, flat)))]
            if flat:
                torch.cat([part.to(buffer.dtype) for part in flat], out=room)
            if not load.wire and load.factor != 1:
                room.mul_(load.factor)
        return buffer


def _wire(dtype: Any) -> Any:
    if dtype.is_complex:
        return dtype
    return torch.float64 if dtype in (torch.float64, torch.int64, torch.int32) else torch.float32


def _like(value: Any, flat: Any) -> Any:
    is_whole_number = not (value.dtype.is_floating_point or value.dtype.is_complex)
    flat = flat.round() if is_whole_number else flat
    return flat.view(value.shape).to(value.device, value.dtype)
