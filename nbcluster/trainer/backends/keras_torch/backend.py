"""Keras on PyTorch in a trainer: its overrides, its gang, and the scope of each cell."""

import contextlib
import re
from collections.abc import Iterator

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.keras_torch import gradients, logs, normalization, randomness
from nbcluster.trainer.backends.keras_torch.checkpoint_state import CheckpointState
from nbcluster.trainer.backends.keras_torch.gang import Gang, form_gang
from nbcluster.trainer.backends.keras_torch.seam import Seam
from nbcluster.trainer.core.collective.link import RankLostError
from nbcluster.trainer.keras.rates import controlled_loop
from nbcluster.trainer.keras.splitting import losses
from nbcluster.trainer.pytorch.defaults import Defaults

_BROKEN_COLLECTIVE = re.compile("ncclRemoteError|NCCL communicator was aborted")


class Backend:
    controlled_loop = staticmethod(controlled_loop)

    def __init__(self) -> None:
        _keep_freed_memory()
        self.context = seam = Seam()
        self.checkpoint_state, self._defaults = CheckpointState(seam), Defaults()
        seam.install()

    def join(self, order: Execute) -> Gang:
        self.context.gang = gang = form_gang(order)
        if gang.ranks > 1:
            for module in (gradients, logs, losses, normalization, randomness):
                module.install(self.context)
        return gang

    def is_echo(self, error: BaseException) -> bool:
        is_broken = isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error))
        return bool(is_broken) or isinstance(error, RankLostError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        self._defaults.restore(self.context.gang.device)
        with self.context.scope(cell):
            yield


def _keep_freed_memory() -> None:
    """glibc hands back all but twice the largest block, of up to 32 MiB, that was ever freed. In a
    new process, each step would so fault its activations in again."""
    bytes(31 * 2**20)
