"""The cell that is running, and the step that is being traced, for the overrides to find."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbcluster.protocol.spec import RunSpec
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.checkpoint.saved_loops import Checkpoints
from nbcluster.trainer.core.controls import Controls
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.reporting import Reporter

if TYPE_CHECKING:
    from nbcluster.trainer.backends.tensorflow.step import Step


@dataclass
class Cell:
    spec: RunSpec
    gang: Gang
    outbox: Outbox
    reporter: Reporter
    controls: Controls
    checkpoints: Checkpoints


class _Thread(threading.local):
    step: "Step | None" = None


class Current:
    cell: Cell | None = None
    # True while the probe holds randomness and batch statistics still.
    probing = False
    # A `fit` winds its own input forward, which a snapshot of a later moment must not undo.
    spared: Collection[int] = ()
    thread = _Thread()


current = Current()


def running_cell() -> Cell:
    if current.cell is None:
        raise RuntimeError("The %%cluster cell that started this has ended.")
    return current.cell
