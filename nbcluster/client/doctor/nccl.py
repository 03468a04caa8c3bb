"""Whether the workers' GPUs can add up a number together, as they will their gradients."""

from itertools import accumulate

from nbcluster.client.doctor import nccl_probes
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node, answers
from nbcluster.client.doctor.basics import unanswered
from nbcluster.client.doctor.report import Finding
from nbcluster.cluster.versions import Fault

SECONDS = 60
_FIX = (
    "Start the workers with `--interface NAME` of a network that they share, with every TCP port "
    "open, and give a container 1 GB of /dev/shm. NCCL_DEBUG=INFO on a worker makes a run say more."
)


def examine(asker: Asker, gpus: dict[Node, list[str]], patience: float) -> list[Finding]:
    """`gpus` has each worker's own, all idle."""
    leader, ranks = next(iter(gpus)), sum(map(len, gpus.values()))
    root = answers({leader: asker.run(leader, nccl_probes.meeting_point)}, patience)[leader]
    if isinstance(root, NoAnswer):
        return [(leader, unanswered(root))]
    firsts = accumulate(map(len, gpus.values()), initial=0)
    questions = {
        node: asker.run(node, nccl_probes.all_reduce, root, own, first, ranks, SECONDS)
        for (node, own), first in zip(gpus.items(), firsts, strict=False)
    }
    results = answers(questions, SECONDS + patience)
    failures = {
        node: result.reason if isinstance(result, NoAnswer) else result
        for node, result in results.items()
        if result
    }
    # Those that only waited are not to blame, if another has a reason.
    hung = {node: f"no result within {SECONDS} s" for node, r in results.items() if r is None}
    return [
        (node, Fault(True, f"An all-reduce through NCCL failed there ({reason}).", _FIX))
        for node, reason in (failures or hung).items()
    ]
