"""The cell and the step that are running, for the overrides to find."""

from collections.abc import Callable, Sequence
from typing import Any

from nbcluster.trainer.backends.keras_torch.gang import Gang
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.host.seam import HostSeam
from nbcluster.trainer.keras.splitting.step import Steps


class Context(Steps[Step], HostSeam):
    gang: Gang
    # The one whose step is running.
    model: Any = None
    # Inside a `torch.nn.SyncBatchNorm`.
    is_synchronizing = False
    # The split check's. They are told what a backward pass has made of its outputs, and get the
    # gradients in an optimizer's place.
    on_backward: Callable[[Any, Sequence[Any]], None] | None = None
    on_apply: Callable[[Sequence[Any]], None] | None = None
