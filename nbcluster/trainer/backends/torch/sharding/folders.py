"""Moving the files that each rank has written into a folder of its own, a piece at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import overridden, override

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
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    writer, group, cell = given["storage_writer"], given.get("process_group"), context.running
    path = getattr(writer, "path", None)
    if not cell or given.get("no_dist") or not isinstance(path, Path):
        return original(*args, **kwargs)
    if not cell.checkpoints.workspace.contains(path):
        return original(*args, **kwargs)
    writes: list[Any] = []
    finishes: list[Callable[[], object]] = []

    def write(write_data: Any, *args: Any, **kwargs: Any) -> Any:
        writes.append(write_data(*args, **kwargs))
        return writes[-1]

    def put_off(finish: Any, *args: Any, **kwargs: Any) -> None:
        finishes.append(partial(finish, *args, **kwargs))

    # Hugging Face's writer can finish by joining all ranks' files, which are not there yet.
    joined = getattr(writer, "consolidated_output_path", None)
    with (
        overridden(writer, "write_data", write),
        overridden(writer, "finish", put_off) if joined else contextlib.nullcontext(),
    ):
        metadata = original(*args, **kwargs)
    rank, places = dist.get_rank(group), [r.storage_data for w in writes for r in w.value()]
    own = {path / place.relative_path for place in places if hasattr(place, "relative_path")}
    own.update(path.glob(f"__{rank}[_.]*"))
    if rank == 0:
        own.update(path.glob(".metadata"), path.glob("*.safetensors.index.json"))
    _share(path, own, group)
    if joined:
        try:
            for finish in finishes:
                finish()
        finally:
            _share(Path(joined), Path(joined).glob("*.safetensors*") if rank == 0 else (), group)
    return metadata


def _share(folder: Path, own: Iterable[Path], group: Any) -> None:
    def move(piece: Any, owner: int) -> None:
        _unmet(dist.broadcast)(piece, group=group, group_src=owner)

    listings = _listings(sorted(own), group)
    if len(set().union(*listings)) < sum(map(len, listings)):
        raise ClusterError(
            f"Several ranks wrote a file of the same name in {folder}, so it would lack their "
            "shards. Give HuggingFaceStorageWriter save_distributed=True."
        )
    for owner, sizes in enumerate(listings):
        _copy(folder, sizes, owner, move, is_owner=dist.get_rank(group) == owner)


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
