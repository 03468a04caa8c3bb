"""Moving the files that each rank has written into a folder of its own, a piece at a time."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

_PIECE_BYTES = 2**24

# Passes a tensor of bytes on from the given rank.
Move = Callable[[Any, int], object]


def gather(folder: Path, group: Any) -> None:
    """Rank 0's folder gets every rank's files."""
    rank = dist.get_rank()

    def move(piece: Any, owner: int) -> None:
        (group.send([piece], 0, 0) if rank else group.recv([piece], owner, 0)).wait()

    for owner, sizes in enumerate(_listings(sorted(folder.iterdir()), None)):
        if owner and rank in (0, owner):
            _copy(folder, sizes, owner, move, is_owner=rank == owner)


def share_saves(context: Context, saver: Any) -> None:
    override(saver, "_save_state_dict", partial(_save, context))


def _save(context: Context, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A relative path is another folder on each rank, and only rank 0's comes back. So each gets
    the whole checkpoint, as if they had one disk."""
    metadata, given = original(*args, **kwargs), inspect.signature(original).bind(*args, **kwargs)
    path, group = (
        getattr(given.arguments["storage_writer"], "path", None),
        given.arguments.get("process_group"),
    )
    if not context.running or given.arguments.get("no_dist") or not isinstance(path, Path):
        return metadata
    if not context.cell.checkpoints.workspace.contains(path):
        return metadata
    rank = dist.get_rank(group)
    own = [*path.glob(f"__{rank}[_.]*"), *(path.glob(".metadata") if rank == 0 else ())]

    def move(piece: Any, owner: int) -> None:
        _unmet(dist.broadcast)(piece, group=group, group_src=owner)

    for owner, sizes in enumerate(_listings(own, group)):
        _copy(path, sizes, owner, move, is_owner=rank == owner)
    return metadata


def _unmet(collective: Any) -> Any:
    """`async_save` comes here in a thread, which must not join the cell's meetings."""
    return inspect.unwrap(collective)


def _listings(own: list[Path], group: Any) -> list[dict[str, int]]:
    found: list[Any] = [None] * dist.get_world_size(group)
    _unmet(dist.all_gather_object)(found, {p.name: p.stat().st_size for p in own}, group=group)
    return found


def _copy(folder: Path, sizes: dict[str, int], owner: int, move: Move, *, is_owner: bool) -> None:
    for name, size in sizes.items():
        with (folder / name).open("rb" if is_owner else "wb") as file:
            for start in range(0, size, _PIECE_BYTES):
                length = min(_PIECE_BYTES, size - start)
                piece = bytearray(file.read(length) if is_owner else length)
                move(torch.frombuffer(piece, dtype=torch.uint8), owner)
                if not is_owner:
                    file.write(piece)
