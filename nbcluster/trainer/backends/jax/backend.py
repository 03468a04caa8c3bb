"""JAX in a trainer: its overrides, its gang, and the scope of each cell."""

import contextlib
import re
from collections.abc import Iterator

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.jax.rendezvous import form_gang
from nbcluster.trainer.backends.jax.seam import Seam
from nbcluster.trainer.core.collective.link import RankLostError
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.host.checkpoint_state import HostState
from nbcluster.trainer.keras.rates import controlled_loop

_BROKEN_COLLECTIVE = re.compile("Gloo .*failed|gloo/transport|NCCL operation .*(remote|abort)")


class Backend:
    controlled_loop = staticmethod(controlled_loop)

    def __init__(self) -> None:
        self.context = seam = Seam()
        self.checkpoint_state = HostState(seam, seam.guests)
        seam.install()

    def join(self, order: Execute) -> Gang:
        self.context.gang = form_gang(order)
        return self.context.gang

    def is_echo(self, error: BaseException) -> bool:
        is_broken = isinstance(error, RuntimeError | ValueError) and _BROKEN_COLLECTIVE.search(
            str(error)
        )
        return bool(is_broken) or isinstance(error, RankLostError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        with self.context.scope(cell):
            yield
