"""Which checkpoints a stored run keeps: the latest, the best, and a spread of the others."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence

from nbcluster.protocol.events import Scalars
from nbcluster.protocol.history import Counts
from nbcluster.protocol.spec import Blob
from nbcluster.store.record import Entry

# However small they are, each is several files.
MOST_CHECKPOINTS = 500
_RECENT_POINTS = 1000


class Losses:
    """The latest points of the series by which a checkpoint may be judged."""

    def __init__(self) -> None:
        self._points: defaultdict[str, deque[tuple[int, int, float]]] = defaultdict(
            lambda: deque(maxlen=_RECENT_POINTS)
        )

    def add(self, scalars: Scalars) -> None:
        for key, points in scalars.points.items():
            if _preference(key) is not None:
                numbered = enumerate(points, scalars.before.get(key, 0) + 1)
                self._points[key].extend((n, step, value) for n, (step, value, _) in numbered)

    def at(self, counts: Counts) -> dict[str, float]:
        found = {}
        for key, points in self._points.items() if not counts.moment.steps else ():
            for number, step, value in points:
                # With `validation_freq`, the last one may be an earlier epoch's.
                is_old = "/epoch_" in key and step + 1 != counts.position[0]
                if number == counts.points.get(key) and math.isfinite(value) and not is_old:
                    found[key] = value
        return found


def _preference(key: str) -> tuple[bool, bool, str] | None:
    """Lowest for the validation loss of `fit`. None for what is no loss of a whole epoch."""
    name = key.lower()
    if "loss" not in name or "batch_" in name or "_vs_iterations" in name:
        return None
    return "val" not in name, not name.endswith("/epoch_loss"), key


def best(entries: Sequence[Entry]) -> Entry | None:
    keys = sorted({key for entry in entries for key in entry.losses}, key=_sort_key)
    scored = [entry for entry in entries if keys and keys[0] in entry.losses]
    return min(scored, key=lambda entry: entry.losses[keys[0]], default=None)


def _sort_key(key: str) -> tuple[bool, bool, str]:
    return _preference(key) or (True, True, key)


def to_keep(
    entries: Sequence[Entry], blobs_of: Callable[[Entry], Collection[Blob]], limit: int
) -> list[Entry]:
    """`entries` are in order. What several share counts once."""
    *earlier, latest = entries
    # An epoch's first, since a change made after it belongs to the next epoch.
    ends = {entry.moment.epochs: entry for entry in reversed(earlier) if not entry.moment.steps}
    kept = [*reversed(ends.values()), latest]
    users = Counter(blob for entry in kept for blob in blobs_of(entry))
    size, spared = sum(blob.size for blob in users), best(kept)
    while size > limit or len(kept) > MOST_CHECKPOINTS:
        epochs = [0, *(entry.moment.epochs for entry in kept)]
        others = [at for at, entry in enumerate(kept[:-1]) if entry is not spared]
        if not others:
            break
        # The one that leaves the shortest stretch without a checkpoint.
        dropped = blobs_of(kept.pop(min(others, key=lambda at: epochs[at + 2] - epochs[at])))
        users.subtract(dropped)
        size -= sum(blob.size for blob in dropped if not users[blob])
    return kept
