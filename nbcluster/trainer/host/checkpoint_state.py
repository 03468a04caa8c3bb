"""Keras's part in checkpoints, with its global generator and the guests' state."""

from collections.abc import Collection, Mapping
from typing import Any

import keras

from nbcluster.keras_compat import GLOBAL_SEED_GENERATOR, global_state, seed_generator
from nbcluster.trainer.checkpoint.snapshot import Role, Way
from nbcluster.trainer.host.guests import Guests
from nbcluster.trainer.keras.checkpoint_state import KerasState
from nbcluster.trainer.keras.seam import Seam

# By name, since PyTorch may not be loaded.
_INERT = {"DataLoader", "SummaryWriter"}


class HostState(KerasState):
    def __init__(self, seam: Seam, guests: Guests) -> None:
        super().__init__(seam)
        self._guests = guests

    def role(self, value: object) -> Role | None:
        if any(base.__name__ in _INERT for base in type(value).__mro__):
            return "inert"
        return self._of_tensorflow(value) or super().role(value)

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        guests = self._guests
        guests.writers.flush()
        generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
        return super().save(self._own(holders)) | {
            "generator": generator and [keras.ops.convert_to_numpy(generator.state)],
            "torch": guests.torch.save(),
            "tensorflow": guests.tensorflow and guests.tensorflow.save(holders),
        }

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        if not super().load(self._own(holders), saved, spared):
            return False
        if saved["generator"]:
            seed_generator.global_seed_generator().state.assign(saved["generator"][0])
        self._guests.torch.load(saved["torch"])
        if saved["tensorflow"] and self._guests.tensorflow:
            self._guests.tensorflow.load(holders, saved["tensorflow"], spared, self._seam.cell)
        return True

    def _of_tensorflow(self, value: object) -> Role | None:
        guest = self._guests.tensorflow
        role: Role | None = guest and guest.role(value)
        return role

    def _own(self, holders: Mapping[Way, Any]) -> dict[Way, Any]:
        return {way: each for way, each in holders.items() if not self._of_tensorflow(each)}
