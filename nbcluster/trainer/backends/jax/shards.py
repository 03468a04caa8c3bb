"""Where a trainer meets split arrays. A cell that has no mesh pays nothing for them."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from jax.sharding import Mesh

from nbcluster.protocol.spec import File
from nbcluster.shipping.remote_values import Staying
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.jax import checkpoints, pieces, results
from nbcluster.trainer.backends.jax.checkpoint_state import JaxState
from nbcluster.trainer.backends.jax.seam import Seam
from nbcluster.trainer.checkpoint.shards import Shards, ShardWriter
from nbcluster.trainer.core.overrides import override


class JaxShards(Shards):
    def __init__(self, seam: Seam, state: JaxState) -> None:
        self._seam, self._state, self._gathering = seam, state, pieces.Gathering()
        self._has_a_mesh = False

    def install(self) -> None:
        override(Mesh, "__new__", self._note_mesh)
        if self._seam.gang.ranks > 1:
            self._gathering.install()

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        gang = self._seam.gang
        # An earlier cell's may be among the values that it has left here.
        self._has_a_mesh = bool(cell.spec.kept) and gang.any(self._has_a_mesh, "meshes")
        cell.checkpoints.shards, self._cell = self, weakref.ref(cell)
        with self._gathering.by(partial(pieces.whole, gang)):
            yield

    @contextlib.contextmanager
    def saving(self) -> Iterator[ShardWriter]:
        if not self._has_a_mesh:
            yield ShardWriter()
            return
        writer = checkpoints.Writer(self._seam.cell, self._seam.gang, self._state, self._gathering)
        with writer.collecting():
            yield writer

    @contextlib.contextmanager
    def loading(self, files: list[File], ranks: int) -> Iterator[None]:
        with checkpoints.loading(files, self._seam.cell.checkpoints.blobs):
            yield

    def returning(
        self, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[dict[str, Staying]]:
        if not self._has_a_mesh:
            return contextlib.nullcontext({})
        cell = self._cell()
        assert cell
        return results.returning(cell, self._seam.gang, self._gathering, inputs, namespace)

    def _note_mesh(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Only of one that other ranks must make too, since they will be waited for."""
        mesh = original(*args, **kwargs)
        if not (self._has_a_mesh or mesh.empty or self._seam.lockstep.is_in_a_step):
            ranks = {device.process_index for device in mesh.devices.flat}
            self._has_a_mesh = len(ranks) == self._seam.gang.ranks
        return mesh
