"""Where a trainer meets sharding. A cell that has no device mesh pays nothing for it."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import wrapt

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import File
from nbcluster.shipping.remote_values import Staying
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.sharding import (
    checkpoints,
    draws,
    folders,
    fsdp,
    results,
    unsupported,
)
from nbcluster.trainer.backends.torch.sharding.background import BackgroundSaves
from nbcluster.trainer.backends.torch.sharding.dropout import OwnDropout
from nbcluster.trainer.backends.torch.sharding.meshes import Meshes
from nbcluster.trainer.checkpoint.shards import Shards, ShardWriter


class TorchShards(Shards):
    def __init__(self, context: Context) -> None:
        self._context, self._fsdp, self.meshes = context, fsdp.Fsdp(context), Meshes()
        self.background = BackgroundSaves(context)

    def install(self) -> None:
        self.meshes.install()
        unsupported.install(self._context)
        OwnDropout(self._context).install()
        for module, hook in (
            ("fsdp", self._fsdp.install),
            ("tensor", draws.install),
            ("checkpoint", self.background.install),
            ("checkpoint.state_dict_saver", partial(folders.share_saves, self._context)),
        ):
            wrapt.register_post_import_hook(hook, f"torch.distributed.{module}")

    def begin(self, cell: Cell) -> None:
        self.meshes.begin(cell.spec)
        self.background.begin()
        cell.checkpoints.shards, self._cell = self, weakref.ref(cell)
        self._was_asked = unsupported.ASKS_FOR_FSDP in os.environ

    def end(self) -> None:
        self._fsdp.allocator.set(is_thrifty=False)
        # Given the option, Accelerate sets this variable, which would bind later cells.
        if not self._was_asked:
            os.environ.pop(unsupported.ASKS_FOR_FSDP, None)

    def settle(self) -> None:
        self._fsdp.reshard()

    @contextlib.contextmanager
    def saving(self) -> Iterator[ShardWriter]:
        if not self.meshes.are_in_use:
            yield ShardWriter()
            return
        writer = checkpoints.Writer(self._context.cell)
        with writer.collecting():
            self.settle()
            yield writer

    @contextlib.contextmanager
    def loading(self, files: list[File], ranks: int) -> Iterator[None]:
        own = self._context.cell.checkpoints
        if self._context.has_flat_shards and ranks != self._context.gang.ranks:
            raise ClusterError(
                f"A checkpoint of FullyShardedDataParallel fits only the {ranks} ranks that saved "
                "it. Use as many, or shard with `fully_shard`, whose checkpoints fit any number."
            )
        self.settle()
        loading = checkpoints.loading(files, own.blobs, own.workspace.scratch, self.meshes)
        with loading if files else contextlib.nullcontext():
            yield

    def returning(
        self, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[dict[str, Staying]]:
        if not self.meshes.are_in_use:
            return contextlib.nullcontext({})
        self.settle()
        cell = self._cell()
        assert cell
        return results.returning(cell, self._context.gang, inputs, namespace)
