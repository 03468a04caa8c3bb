"""PyTorch in a trainer: its overrides, its gang, and the scope of each cell."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.torch import (
    collectives,
    libraries,
    parallel,
    positions,
    randomness,
    rates,
    rendezvous,
)
from nbcluster.trainer.backends.torch.checkpoint_state import CheckpointState
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.gang import Gang, RanksDiverged
from nbcluster.trainer.backends.torch.sharding.shards import TorchShards
from nbcluster.trainer.core.controls import Loop, found_in
from nbcluster.trainer.event_writers import EventWriters
from nbcluster.trainer.pytorch.defaults import Defaults

_BROKEN_COLLECTIVE = re.compile("gloo/transport|ncclRemoteError|NCCL communicator was aborted")


class Backend:
    def __init__(self) -> None:
        self.context = context = Context()
        self._defaults, self._summaries = Defaults(), EventWriters(context)
        self.checkpoint_state = CheckpointState(context, self._summaries)
        # TensorBoard's own switch. Without it, making a writer imports TensorFlow.
        sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")
        self._summaries.install()
        self._shards = TorchShards(context)
        self._shards.install()
        for module in (collectives, parallel, positions, randomness, libraries):
            module.install(context)

    def join(self, order: Execute) -> Gang:
        os.environ.update(rendezvous.environment(order))
        self.context.gang = rendezvous.form_gang(order)
        return self.context.gang

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        modules = found_in(state, torch.nn.Module)
        self.context.gang.after_epoch = lambda: parallel.sort_buckets(modules)
        return rates.controlled_loop(epochs, state)

    def is_echo(self, error: BaseException) -> bool:
        if isinstance(error, RanksDiverged):
            return error.is_echo
        is_broken = isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error))
        return bool(is_broken) or isinstance(error, torch.distributed.DistNetworkError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        context, gang = self.context, self.context.gang
        os.environ.update(rendezvous.environment(cell.order))
        self._shards.begin(cell)
        self._forget_earlier_cells(gang)
        randomness.seed_everything(cell.spec.seed)
        context.begin()
        collectives_before = gang.collectives()
        try:
            with self._summaries.streaming():
                yield
            # Its files are among the cell's results.
            self._shards.background.wait()
        finally:
            gang.after_epoch = lambda: None
            self._shards.end()
        is_apart = gang.collectives() == collectives_before and not collectives.subgroups()
        if gang.ranks > 1 and context.has_stepped and is_apart and not context.wrappers:
            cell.outbox.notice(
                "Each rank trained a copy of its own, and only rank 0's comes back. To train one "
                "model on all ranks, wrap it in DistributedDataParallel in this cell, and give "
                "the loader a DistributedSampler."
            )

    def _forget_earlier_cells(self, gang: Gang) -> None:
        self._defaults.restore(gang.device)
        for group in collectives.subgroups():
            if group.group_name not in self._shards.meshes.group_names():
                torch.distributed.destroy_process_group(group)
