"""Which workers have asked for which blobs, and so whom the next one should ask."""

from collections import defaultdict
from collections.abc import Container, Iterable

from nbcluster.protocol.blobs import Route, Routes
from nbcluster.protocol.spec import Blob

# How many workers fetch a blob from each one that has it.
FAN_OUT = 2


class Sources:
    """A blob's workers form a tree, in the order of asking, whose root reads from the scheduler.

    It is only a hint: a worker may since have dropped the blob, or never have got it.
    """

    def __init__(self, workers: Container[str]) -> None:
        self._workers = workers
        # By digest. Blobs that were asked for together share one tuple.
        self._askers: dict[str, tuple[str, ...]] = {}
        self._turn = 0

    def route(self, worker: str, blobs: list[Blob]) -> Routes:
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for index, blob in enumerate(blobs):
            # By identity, since hashing a long tuple for each blob would take too long.
            groups[id(self._askers.get(blob.digest))].append(index)
        routes = []
        for indexes in groups.values():
            digests = [blobs[index].digest for index in indexes]
            listed = self._askers.get(digests[0], ())
            earlier = [other for other in listed if other != worker and other in self._workers]
            self._askers |= dict.fromkeys(digests, (*earlier, worker))
            # The second is for when the first fails. All differ in it, so none is swamped.
            peers = [earlier[(len(earlier) - 1) // FAN_OUT], earlier[-1]] if earlier else []
            routes.append(Route(list(dict.fromkeys(peers)), indexes))
        self._turn += 1
        return Routes(self._turn, routes)

    def forget(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._askers.pop(digest, None)
