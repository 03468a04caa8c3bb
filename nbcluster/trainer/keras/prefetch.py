"""Drawing batches early, so that they can be on their way to the devices."""

import math
from collections import deque
from collections.abc import Iterator

import keras

from nbcluster.trainer.keras.seam import Batch

# Of one call, on each device. It holds them twice, and the next call's beside them.
_MOST_NUMBERS = 2**24


def drawn_ahead(batches: Iterator[Batch], steps: int, replicas: int) -> Iterator[Batch]:
    """Each knows of those for the next call. An error still comes only in its batch's turn."""
    ahead, together = deque[Batch](), 0

    def hand_out(keep: int) -> Iterator[Batch]:
        while len(ahead) > keep:
            yield ahead[0]
            # Whoever keeps a batch must not keep all later ones.
            ahead.popleft().following = None

    try:
        for batch in batches:
            batch.together = together = together or _steps_in_a_call(batch, steps, replicas)
            if ahead:
                ahead[-1].following = batch
            ahead.append(batch)
            yield from hand_out(together)
    except Exception:
        yield from hand_out(0)
        raise
    yield from hand_out(0)


def _steps_in_a_call(batch: Batch, steps: int, replicas: int) -> int:
    """The same on all ranks. It divides an execution's steps, so that one trace serves."""
    if steps == 1:
        return 1
    leaves = [leaf for leaf in keras.tree.flatten(batch.rows(0, 1)) if leaf is not None]
    row = sum(math.prod(size or 1 for size in leaf.shape) for leaf in leaves)
    most = _MOST_NUMBERS * replicas // max(row * batch.total, 1)
    return max((n for n in range(1, min(steps, most) + 1) if steps % n == 0), default=1)
