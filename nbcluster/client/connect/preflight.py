"""The quick checks that run at connect."""

import warnings

from distributed import Client

from nbcluster import settings
from nbcluster.client.doctor import basics
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node
from nbcluster.client.doctor.report import Finding, listed, merge
from nbcluster.cluster import versions
from nbcluster.cluster.versions import Fault
from nbcluster.protocol.errors import ClusterError, ClusterWarning

MOST_NAMED = 4


def check(client: Client, *, is_notebook: bool = True) -> None:
    """Refuse a cluster that cannot work, and warn of what may not."""
    scheduler, workers = (asker := Asker(client)).nodes(settings.seconds("silence-timeout"))
    if isinstance(workers, NoAnswer):
        raise ClusterError(
            f"The {scheduler} is not answering ({workers.reason}). Check that it is still running."
        )
    nodes = [scheduler, *workers]
    here = Node("notebook" if is_notebook else "this machine")
    found = basics.take_inventory(asker, here, nodes, settings.seconds("connect-timeout"))
    # A node may only be busy, and one stuck worker should not lock everybody out.
    silent = [(node, basics.unanswered(why, is_fatal=False)) for node, why in found.silent.items()]
    findings = _without_barring_others([*silent, *basics.quick_findings(found)], found)
    lines = {
        fault: f"On {listed(where, MOST_NAMED)}: {fault.problem} {fault.fix}"
        for fault, where in merge(findings).items()
    }
    if failures := [line for fault, line in lines.items() if fault.is_fatal]:
        # An address alone does not get through TLS.
        target = scheduler.address if scheduler.address.startswith("tcp://") else "TARGET"
        doctor = f"%cluster doctor {target}" if is_notebook else "nbcluster doctor FILE"
        advice = f"`{doctor}` examines every node."
        raise ClusterError("\n".join(["This cluster cannot run cells.", *failures, advice]))
    for line in lines.values():
        warnings.warn(line, ClusterWarning, stacklevel=2)


def _without_barring_others(findings: list[Finding], found: basics.Inventory) -> list[Finding]:
    """The scheduler turns away a worker that cannot train, so the rest can train."""
    fatal = {finding for finding in findings if finding[1].is_fatal}
    turned_away = {
        (worker, fault)
        for worker in found.workers
        if worker in found.versions
        for fault in versions.framework_faults(found.versions[worker], {}, "")
    }
    if fatal - turned_away or {worker for worker, _ in fatal} == set(found.workers):
        return findings
    return [
        (node, Fault(False, f"{fault.problem} It gets no runs.", fault.fix))
        if fault.is_fatal
        else (node, fault)
        for node, fault in findings
    ]
