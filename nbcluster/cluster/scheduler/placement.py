"""Which ranks a gang's workers hold, and on which GPUs."""

from collections.abc import Iterable, Mapping, Sequence

from nbcluster.cluster.worker.devices import identity, share_out
from nbcluster.protocol.orders import Joined, Placement
from nbcluster.protocol.spec import Framework


def place_ranks(
    gang: Sequence[str],
    framework: Framework,
    workers: Mapping[str, Joined],
    taken: Iterable[Placement],
) -> list[Placement]:
    """Shares change as workers come and go, so GPUs that other runs have `taken` are left out."""
    shares = share_out({address: (w.host, w.gpus) for address, w in workers.items()})
    busy = {
        identity(workers[other.worker].host, gpu)
        for other in taken
        if other.worker in workers
        for gpu in other.gpus or ()
    }
    placements: list[Placement] = []
    for worker in gang:
        host = workers[worker].host
        gpus = tuple(gpu for gpu in shares[worker] if identity(host, gpu) not in busy)
        count = max(1, len(gpus)) if framework == "torch" else 1
        first = len(placements)
        own = gpus if workers[worker].gpus else None
        placements += [
            Placement(worker, first + local, local, count, own) for local in range(count)
        ]
    return placements
