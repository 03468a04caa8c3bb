"""Giving PyTorch's generators numbers of a rank's own for a while.

They follow from the rank and the shared state, so they need no place in a checkpoint.
"""

from typing import Any

import torch
import xxhash

# The upper half of the seed of a CPU's generator that has parted, which draws by the lower half
# alone. The mark goes with the state, so it is right again when activation checkpointing restores
# that.
_PARTED = 0x6E62636C


def generators(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _digest(generator: Any, salt: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(generator.get_state().numpy(), salt) >> 1


def part(device: Any, rank: int) -> list[tuple[Any, Any, int]]:
    if torch.initial_seed() >> 32 == _PARTED:
        return []
    parted = []
    for generator in generators(device):
        shared = generator.get_state()
        seed = _digest(generator, 1 + rank)
        is_marked = generator is torch.default_generator
        generator.manual_seed(_PARTED << 32 | seed % 2**32 if is_marked else seed)
        parted.append((generator, shared, _digest(generator)))
    return parted


@torch.compiler.disable
def rejoin(parted: list[tuple[Any, Any, int]]) -> None:
    for generator, shared, untouched in parted:
        # A model that draws nothing leaves the shared numbers as they are in one process.
        has_drawn = _digest(generator) != untouched
        generator.set_state(shared)
        if has_drawn:
            torch.rand((), generator=generator, device=generator.device)
