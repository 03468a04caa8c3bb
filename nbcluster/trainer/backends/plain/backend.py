"""A trainer with no framework: its gang, and the scope of each cell."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Cell, Context
from nbcluster.trainer.checkpoint.snapshot import Outline, Role, Way
from nbcluster.trainer.core.collective.connecting import connect
from nbcluster.trainer.core.collective.link import RankLostError
from nbcluster.trainer.core.controls import NO_OPTIMIZER, Loop
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.core.seeds import seed_python

_FRAMEWORKS = ("keras", "tensorflow", "torch", "jax")


class CheckpointState:
    """All that a loop changes is in Python's own objects, which a snapshot holds anyway."""

    def role(self, value: object) -> Role | None:
        return None

    def parts(self, holder: Any) -> Iterable[tuple[str, object]]:
        return ()

    def save(self, holders: Mapping[Way, Any]) -> object:
        return None

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        return True

    def models_in(self, state: object) -> list[object]:
        return []

    def outline(self, holder: Any) -> Outline | None:
        return None

    def export(self, model: Any, stem: Path) -> Path | None:
        return None


class Backend:
    def __init__(self) -> None:
        self.context, self.checkpoint_state = Context(), CheckpointState()

    def join(self, order: Execute) -> Gang:
        return Gang(connect(order), ["CPU:0"])

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        return Loop(int(epochs), lambda: None, lambda rate: None, NO_OPTIMIZER)

    def is_echo(self, error: BaseException) -> bool:
        return isinstance(error, RankLostError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        seed_python(cell.spec.seed)
        yield
        loaded = next((name for name in _FRAMEWORKS if name in sys.modules), None)
        if loaded and cell.spec.framework == "none":
            cell.outbox.notice(
                f"The cell loaded {loaded} without naming it, so each rank used it alone. To train "
                f"one model on all ranks, add `import {loaded}` to the cell."
            )
