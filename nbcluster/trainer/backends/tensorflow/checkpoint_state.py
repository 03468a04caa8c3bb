"""TensorFlow's part in checkpoints: its modules, data sets and random generators."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from nbcluster.trainer.backends.tensorflow import pipelines
from nbcluster.trainer.backends.tensorflow.randomness import Randomness
from nbcluster.trainer.backends.tensorflow.seam import Seam
from nbcluster.trainer.backends.tensorflow.variables import copies
from nbcluster.trainer.checkpoint.snapshot import Role, Way
from nbcluster.trainer.keras.checkpoint_state import KerasState

_FUNCTION = tf.__internal__.function.Function
_INERT = (
    tf.distribute.Strategy,
    _FUNCTION,
    tf.data.Iterator,
    tf.GradientTape,
    tf.train.CheckpointManager,
    tf.train.Checkpoint,
    summary_ops_v2.SummaryWriter,
)


class CheckpointState(KerasState):
    def __init__(self, seam: Seam, randomness: Randomness) -> None:
        super().__init__(seam)
        self._randomness = randomness

    def role(self, value: object) -> Role | None:
        kind = type(value)
        if issubclass(kind, tf.Module):
            return "holder"
        if issubclass(kind, tf.data.Dataset):
            return "source"
        return "inert" if issubclass(kind, _INERT) else super().role(value)

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        datasets, others = _datasets_and_others(holders)
        sources = {way: pipelines.save(data) for way, data in datasets.items()}
        return super().save(others) | {"sources": sources, "random": self._randomness.save()}

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        (datasets, others), cell = _datasets_and_others(holders), self._seam.cell
        if not super().load(others, saved, spared):
            return False
        for way, data in datasets.items():
            if way in saved["sources"]:
                pipelines.load(data, saved["sources"][way], spared, cell.outbox.notice)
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


def _datasets_and_others(holders: Mapping[Way, Any]) -> tuple[dict[Way, Any], dict[Way, Any]]:
    datasets = {way: each for way, each in holders.items() if isinstance(each, tf.data.Dataset)}
    return datasets, {way: each for way, each in holders.items() if way not in datasets}
