"""The quick checks that run at connect."""

import warnings
from typing import Any

from nbcluster import settings
from nbcluster.client.doctor import basics
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node, answers
from nbcluster.client.doctor.report import listed, merge
from nbcluster.protocol.errors import ClusterError, ClusterWarning

MOST_NAMED = 4


def check(client: Any) -> None:
    """Refuse a cluster that cannot work, and warn of what may not."""
    asker, scheduler = Asker(client), Node("scheduler", client.scheduler.address)
    workers = answers({scheduler: asker.workers()}, settings.seconds("silence-timeout"))[scheduler]
    if isinstance(workers, NoAnswer):
        raise ClusterError(
            f"The {scheduler} is not answering ({workers.reason}). Check that it is still running."
        )
    nodes = [scheduler, *(Node("worker", address) for address in sorted(workers))]
    found = basics.survey(asker, Node("notebook"), nodes, settings.seconds("connect-timeout"))
    # A node may only be busy, and one stuck worker should not lock everybody out.
    silent = [(node, basics.unanswered(why, is_fatal=False)) for node, why in found.silent.items()]
    lines = {
        fault: f"On {listed(where, MOST_NAMED)}: {fault.problem} {fault.fix}"
        for fault, where in merge([*silent, *basics.quick_findings(found)]).items()
    }
    if failures := [line for fault, line in lines.items() if fault.is_fatal]:
        # An address alone does not get through TLS.
        target = scheduler.address if scheduler.address.startswith("tcp://") else "TARGET"
        advice = f"`%cluster doctor {target}` examines every node."
        raise ClusterError("\n".join(["This cluster cannot run cells.", *failures, advice]))
    for line in lines.values():
        warnings.warn(line, ClusterWarning, stacklevel=2)
