"""Which ranks a gang's workers hold, and on which GPUs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Joined, Placement
from nbcluster.protocol.spec import Framework, RunSpec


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
        count = max(1, len(gpus)) if framework in ("torch", "keras-torch") else 1
        first = len(placements)
        own = gpus if workers[worker].gpus else None
        hosts = workers[worker].tpu_hosts
        placements += [
            Placement(worker, first + local, local, count, own, hosts) for local in range(count)
        ]
    return placements


def workers_wanted(spec: RunSpec, workers: Mapping[str, Joined]) -> tuple[int, int] | None:
    """A TPU slice works only as a whole, so a run on one takes no share and never shrinks."""
    sizes = {worker.tpu_hosts for worker in workers.values()}
    if spec.framework != "jax" or len(sizes) != 1 or (hosts := sizes.pop()) is None:
        return spec.workers
    if not hosts:
        return spec.workers or (len(workers), len(workers))
    if spec.workers and not spec.workers[0] <= hosts <= spec.workers[1]:
        raise ClusterError(
            "A JAX run takes all the hosts of one TPU slice, and these workers' slice has "
            f"{hosts}. Use `-n {hosts}`."
        )
    return hosts, hosts


_Gpu = tuple[str, str]


def identity(host: str, gpu: str) -> _Gpu:
    """An index means something only on its host. A UUID is one card under any host name, as when
    two containers share a machine."""
    return host if gpu.isdigit() else "", gpu


def share_out(workers: Mapping[str, tuple[str, Sequence[str]]]) -> dict[str, list[str]]:
    """From each worker's host and visible GPUs, the GPUs that it alone may use.

    As many workers as possible get one, then a second, and so on. Workers that see the same GPUs
    get equally many, since the ranks of a gang must match: a remainder stays idle. With fewer
    GPUs than workers, those that come last in `workers` get none.
    """
    seen = _comparable(workers)
    owners: dict[_Gpu, str] = {}

    def gain_one(worker: str, tried: set[str]) -> bool:
        tried.add(worker)
        if free := next((gpu for gpu in seen[worker] if gpu not in owners), None):
            owners[free] = worker
            return True
        # Take one from a worker that can replace it.
        for gpu in seen[worker]:
            if owners[gpu] not in tried and gain_one(owners[gpu], tried):
                owners[gpu] = worker
                return True
        return False

    wanting = list(seen)
    while wanting:
        served = [worker for worker in wanting if gain_one(worker, set())]
        # One process can use only one MIG instance.
        wanting = [worker for worker in served if not seen[worker][0][1].startswith("MIG-")]

    alike = defaultdict(list)
    for worker, gpus in seen.items():
        alike[frozenset(gpus)].append(worker)
    shares: dict[str, list[str]] = {}
    for group in alike.values():
        # Neighbours in the list tend to share the fastest links, so deal in runs.
        pool = [gpu[1] for gpu in seen[group[0]] if owners.get(gpu) in group]
        each = max(1, len(pool) // len(group))
        shares |= {worker: pool[at * each : (at + 1) * each] for at, worker in enumerate(group)}
    return {worker: shares[worker] for worker in workers}


def _comparable(workers: Mapping[str, tuple[str, Sequence[str]]]) -> dict[str, list[_Gpu]]:
    # Where a neighbour names its cards by UUID, a bare index could be any of them.
    by_uuid = {host for host, gpus in workers.values() if not all(map(str.isdigit, gpus))}
    return {
        worker: [
            identity(host, gpu)
            for gpu in dict.fromkeys(gpus)
            if not (gpu.isdigit() and host in by_uuid)
        ]
        for worker, (host, gpus) in workers.items()
    }
