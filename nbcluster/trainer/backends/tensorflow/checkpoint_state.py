"""TensorFlow's part in checkpoints: its modules, data sets and random generators."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.randomness import Randomness
from nbcluster.trainer.backends.tensorflow.seam import Seam
from nbcluster.trainer.checkpoint.snapshot import Role, Way
from nbcluster.trainer.keras.checkpoint_state import KerasState
from nbcluster.trainer.tf_io import checkpoints
from nbcluster.trainer.tf_io.tensors import copies

_FUNCTION = tf.__internal__.function.Function
_INERT = (tf.distribute.Strategy, tf.GradientTape, tf.train.CheckpointManager, tf.train.Checkpoint)


class CheckpointState(KerasState):
    def __init__(self, seam: Seam, randomness: Randomness) -> None:
        super().__init__(seam)
        self._randomness = randomness

    def role(self, value: object) -> Role | None:
        kind = type(value)
        if issubclass(kind, tf.Module):
            return "holder"
        return (
            "inert" if issubclass(kind, _INERT) else checkpoints.role(value) or super().role(value)
        )

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        own = {"sources": checkpoints.save(holders), "random": self._randomness.save()}
        return super().save(checkpoints.others(holders)) | own

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        cell = self._seam.cell
        if not super().load(checkpoints.others(holders), saved, spared):
            return False
        checkpoints.load(holders, saved["sources"], spared, cell.outbox.notice)
        self._randomness.load(saved["random"])
        uncounted = self._randomness.counters.uncounted
        for name, value in cell.checkpoints.namespace.items():
            if issubclass(type(value), _FUNCTION) and value._name in uncounted:
                cell.outbox.notice(
                    f"`{name}` was first called before the loop, so its `tf.random` numbers "
                    "start over, and differ from an undisturbed run's."
                )
        return True

    def _is_spared(self, variable: Any, spared: Collection[int]) -> bool:
        return any(id(copy) in spared for copy in copies(variable))
