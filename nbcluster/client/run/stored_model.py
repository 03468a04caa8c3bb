"""The model in a stored run's latest checkpoint."""

import warnings
from collections.abc import Mapping
from typing import Any

from nbcluster import settings
from nbcluster.protocol.errors import ClusterError, ClusterWarning
from nbcluster.shipping.standalone import open_alone
from nbcluster.store.reading import DamageError, Stored
from nbcluster.store.record import WEIGHTS, Entry


def stored_model(stored: Stored, namespace: Mapping[str, Any]) -> tuple[Entry, Any]:
    """Of the latest that is whole."""
    stored.refresh()
    if not stored.record.checkpoints:
        raise ClusterError(
            f"{stored.record.name} has no stored checkpoint. The first is saved when an epoch of "
            "`fit`, or of `nbcluster.epochs` with a `state`, has ended."
        )
    try:
        return stored.steadily(lambda: _open(stored, stored.record.checkpoints[-1], namespace))
    except DamageError:
        for entry in reversed(stored.record.checkpoints[:-1]):
            try:
                found = _open(stored, entry, namespace)
            except DamageError:
                continue
            text = f"The latest checkpoint is damaged. This is the model as it was {entry.where}."
            warnings.warn(text, ClusterWarning, stacklevel=3)
            return found
        raise


def _open(stored: Stored, entry: Entry, namespace: Mapping[str, Any]) -> tuple[Entry, Any]:
    files = ", ".join(f"{stored.folder.place}/{WEIGHTS}/{name}" for name in entry.weights)
    advice = f" Build the model, and load its weights from {files}." if files else ""
    if files.endswith(".metadata"):
        advice += " Copy that file to `.metadata` beside it, for torch.distributed.checkpoint.load."
    if not (model := stored.checkpoint(entry).model):
        why = "could not be pickled"
        if any(name.endswith(".metadata") for name in entry.weights):
            why = f"is sharded, and too large for the notebook, or {why}"
        raise ClusterError(f"The model of {stored.record.name} {why}.{advice}")
    with stored.copy_of(model.blobs, settings.scratch_folder()) as copies:
        try:
            return entry, open_alone(model, copies.open, namespace)
        except Exception as error:
            reason = error if isinstance(error, ClusterError) else f"{error!r}."
            raise ClusterError(f"The model cannot be rebuilt here. {reason}{advice}") from error
