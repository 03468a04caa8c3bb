"""PyTorch in a trainer: joining a gang once, and setting the scene for each cell."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from nbcluster.protocol.orders import Execute
from nbcluster.shipping.kinds import torch as torch_kinds
from nbcluster.trainer.backend import Scene
from nbcluster.trainer.backends.torch import (
    collectives,
    parallel,
    randomness,
    rates,
    rendezvous,
    summaries,
)
from nbcluster.trainer.backends.torch.checkpoint_state import CheckpointState
from nbcluster.trainer.backends.torch.context import Cell, Current, running_cell
from nbcluster.trainer.backends.torch.files import FileSharing
from nbcluster.trainer.backends.torch.gang import EPOCH_END, Gang, RanksDiverged
from nbcluster.trainer.core.controls import Loop

_BROKEN_COLLECTIVE = re.compile("gloo/transport|ncclRemoteError|NCCL communicator was aborted")


class Backend:
    def __init__(self) -> None:
        summaries.install()
        self._gang: Gang | None = None
        self._defaults = torch_kinds.settings()
        self.checkpoint_state = CheckpointState()

    def join(self, order: Execute) -> None:
        os.environ.update(rendezvous.environment(order))
        self._gang = self._gang or rendezvous.form_gang(order)

    def devices(self) -> list[str]:
        assert self._gang is not None
        device = self._gang.device
        return [f"GPU:{device.index}" if device.type == "cuda" else "CPU:0"]

    def broadcast(self, values: list[float]) -> list[float]:
        assert self._gang is not None
        values = self._gang.meet(EPOCH_END, values)
        parallel.sort_buckets(running_cell().looped)
        return values

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        running_cell().looped = rates.found_in(state, torch.nn.Module)
        return rates.controlled_loop(epochs, state)

    def rate_of(self, state: Any) -> float | None:
        return rates.rate_of(state)

    def is_echo(self, error: BaseException) -> bool:
        if isinstance(error, RanksDiverged):
            return error.is_echo
        is_broken = isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error))
        return bool(is_broken) or isinstance(error, torch.distributed.DistNetworkError)

    def last_collective(self) -> tuple[int, int]:
        assert self._gang is not None
        return self._gang.last_collective()

    def tally(self) -> int | None:
        return None if self._gang is None or self._gang.has_diverged else self._gang.tally()

    @contextlib.contextmanager
    def cell(self, scene: Scene) -> Iterator[None]:
        gang = self._gang
        assert gang is not None
        self._forget_earlier_cells(gang)
        randomness.seed_everything(scene.order.spec.seed)
        Current.cell = cell = Cell(scene, gang, FileSharing(gang, scene.checkpoints.workspace))
        collectives_before = gang.collectives()
        try:
            with summaries.streaming():
                yield
        finally:
            Current.cell = None
        is_apart = gang.collectives() == collectives_before and not collectives.subgroups()
        if gang.ranks > 1 and cell.has_stepped and is_apart and not cell.wrappers:
            scene.outbox.notice(
                "Each rank trained a copy of its own, and only rank 0's comes back. To train one "
                "model on all ranks, wrap it in DistributedDataParallel in this cell, and give "
                "the loader a DistributedSampler."
            )

    def _forget_earlier_cells(self, gang: Gang) -> None:
        """The notebook owns the state, and sends what it has."""
        torch_kinds.apply_settings(self._defaults)
        torch.set_grad_enabled(True)
        torch.set_default_device(None)
        torch.autograd.set_detect_anomaly(False)
        # What was compiled for an earlier cell's classes would only fill the cache.
        torch.compiler.reset()
        for group in collectives.subgroups():
            torch.distributed.destroy_process_group(group)
        if gang.device.type == "cuda":
            torch.cuda.set_device(gang.device)
            torch.cuda.empty_cache()
