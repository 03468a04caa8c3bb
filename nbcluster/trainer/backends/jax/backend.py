"""JAX in a trainer: its overrides, its gang, and the scope of each cell."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import api
from jax._src.mesh import empty_concrete_mesh

from nbcluster.protocol.events import Notice
from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.jax import tpus
from nbcluster.trainer.backends.jax.checkpoint_state import JaxState
from nbcluster.trainer.backends.jax.loop_state import LoopState
from nbcluster.trainer.backends.jax.rates import Rates
from nbcluster.trainer.backends.jax.rendezvous import form_gang
from nbcluster.trainer.backends.jax.seam import Seam
from nbcluster.trainer.backends.jax.shards import JaxShards
from nbcluster.trainer.core.collective.link import RankLostError
from nbcluster.trainer.core.controls import Loop
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.core.overrides import override

_BROKEN_COLLECTIVE = re.compile("Gloo .*failed|gloo/transport|NCCL operation .*(remote|abort)")
# A rank that has gone is noticed long before, so this one has not come to the same program.
_NEVER_MET = re.compile("Gloo context initialization failed: DEADLINE_EXCEEDED")
_OWN_COPIES = (
    "Each rank computed gradients by itself, and only rank 0's results come back. To train one "
    "model on all ranks, make a mesh of `jax.devices()` in this cell, and split each batch over it "
    "with `jax.device_put`."
)


class Backend:
    def __init__(self) -> None:
        self.context = seam = Seam()
        self.checkpoint_state = state = JaxState(seam, seam.guests)
        self._shards, self._rates = JaxShards(seam, state), Rates(seam.lockstep)
        self._has_gradients = False
        seam.install()
        self._rates.install()
        # Each `jax.grad` comes by here, under whichever name it was imported.
        override(api, "_check_scalar", self._note_gradient)

    def join(self, order: Execute) -> Gang:
        self.context.gang = gang = form_gang(order)
        if gang.ranks > 1:
            self.context.lockstep.install(gang)
        self._shards.install()
        return gang

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        current = LoopState(state)
        if not self.context.cell.controls.is_in_saved_loop:
            self.checkpoint_state.loop = current
        return self._rates.controlled_loop(epochs, current)

    def is_echo(self, error: BaseException) -> bool:
        text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
        is_broken = _BROKEN_COLLECTIVE.search(text) and not _NEVER_MET.search(text)
        return bool(is_broken) or isinstance(error, RankLostError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        seam = self.context
        seam.lockstep.has_shared = self._has_gradients = False
        self._rates.begin()
        if waste := tpus.unused(cell.order, seam.gang.devices[0]):
            cell.outbox.add(Notice(waste), from_any_rank=True)
        try:
            # On leaving, it also undoes the cell's own `jax.set_mesh`.
            with jax.set_mesh(empty_concrete_mesh), seam.scope(cell), self._shards.scope(cell):
                yield
        finally:
            self.checkpoint_state.loop = None
        if seam.gang.ranks > 1 and self._has_gradients and not seam.lockstep.has_shared:
            cell.outbox.notice(_OWN_COPIES)

    def _note_gradient(self, original: Any, *args: Any) -> Any:
        self._has_gradients = True
        return original(*args)
