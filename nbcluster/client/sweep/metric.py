"""Which of a trial's scalars decides, and in which direction."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nbcluster.protocol.errors import ClusterError

_LOWER = {"loss", "error", "mse", "mae", "mape", "msle", "rmse", "crossentropy", "perplexity"}
_HIGHER = {"accuracy", "acc", "auc", "precision", "recall", "f1", "fbeta", "iou", "r2", "reward"}
_VALIDATION = {"valid", "validation"}


@dataclass(frozen=True)
class Metric:
    name: str
    maximize: bool = False

    @classmethod
    def read(cls, given: Any) -> "Metric":
        if not isinstance(given, str) or not given.strip():
            raise ClusterError(f"--metric takes a name, such as max:val_accuracy, not {given!r}.")
        direction, colon, name = (part.strip() for part in given.partition(":"))
        if colon:
            if direction.lower() not in ("min", "max") or not name:
                raise ClusterError(f"--metric takes min:NAME or max:NAME, not {given!r}.")
            return cls(name, direction.lower() == "max")
        name = given.strip()
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        if bool(words & _LOWER) == bool(words & _HIGHER):
            raise ClusterError(
                f"Is a lower or a higher {name} better? Write --metric min:{name} or max:{name}."
            )
        return cls(name, bool(words & _HIGHER))

    def key_in(self, keys: Collection[str]) -> str | None:
        """It may be named as in `run.scalars`, as in Keras's logs, or by the cell's own tag."""
        for key in keys:
            if self.name == key:
                return key
        found = [key for key in keys if self.name == short_name(key)]
        found = found or [key for key in keys if key.endswith(f"/{self.name}")]
        found = found or [key for key in keys if _words(self.name) in _endings(key)]
        return found[0] if len(found) == 1 else None

    def rank(self, value: float | None) -> float:
        """Lower is better. A value that is missing or not finite comes last."""
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.maximize else value


def short_name(key: str) -> str:
    """The name in Keras's logs, for a series that has one."""
    return re.sub("^validation/epoch_", "val_", key).removeprefix("train/epoch_")


def _endings(key: str) -> list[frozenset[str]]:
    # Keras calls a notebook's second AUC auc_1.
    parts = re.sub(r"_\d+$", "", short_name(key)).split("/")
    # The tag alone would make a validation score pass for the training one.
    is_split = len(parts) > 1 and _words(parts[-2]) == {"val"}
    return [_words("/".join(parts[-2:])), *([] if is_split else [_words(parts[-1])])]


def _words(name: str) -> frozenset[str]:
    """Alike for val_loss, val/loss and Loss/validation."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    return frozenset("val" if word in _VALIDATION else word for word in words) - {"train"}
