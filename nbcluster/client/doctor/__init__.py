"""Examining a cluster, also one that `connect` refuses."""

from collections import defaultdict

from dask.utils import format_bytes
from distributed import Client

from nbcluster import settings
from nbcluster.client.doctor import accelerators, basics, network
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node
from nbcluster.client.doctor.basics import Inventory
from nbcluster.client.doctor.report import Report, listed
from nbcluster.client.tables import Table, counted
from nbcluster.cluster.versions import TITLES, Fault


def examine(client: Client | None, *, here: str = "this machine") -> Report:
    """Check this machine, called `here` in the report, and every node of the client's cluster."""
    patience = 3 * settings.seconds("connect-timeout")
    asker, others, subject = Asker(client), [], here
    if client is not None:
        scheduler, workers = asker.nodes(patience)
        if isinstance(workers, NoAnswer):
            return Report(str(scheduler), [(scheduler, basics.unanswered(workers))])
        others = [scheduler, *workers]
        subject = f"{scheduler} and {counted(len(workers), 'worker')}"

    found = basics.take_inventory(asker, Node(here), others, patience)
    findings = [(node, basics.unanswered(answer)) for node, answer in found.silent.items()]
    findings += [*basics.quick_findings(found), *basics.further_findings(found)]
    if others and not found.workers:
        fix = f"Start some with `dask worker {scheduler.address}`, or `nbcluster join FILE`."
        findings.append((scheduler, Fault(False, "It has no workers.", fix)))
    # One after the other: loading a framework takes the cores that a fast link needs.
    link_findings, links = network.examine(asker, found, patience)
    device_findings, devices = accelerators.examine(asker, found, patience)
    tables = [_nodes_table(found, devices), links, _proxies_table(found)]
    return Report(subject, [*findings, *device_findings, *link_findings], tables)


def _nodes_table(found: Inventory, devices: dict[Node, str]) -> Table:
    shown = {"nbcluster", found.framework}.union(*found.versions.values())
    packages = [name for name in TITLES if name in shown]
    rows = []
    for node in found.nodes:
        versions, facts = found.versions.get(node), found.facts.get(node)
        rows.append(
            [
                str(node),
                facts["host"] if facts else "?",
                *(versions.get(name, "none") if versions else "?" for name in packages),
                devices.get(node, "" if node.role == "scheduler" else "?"),
                format_bytes(facts["free"]) if facts else "?",
            ]
        )
    titles = [TITLES[name] for name in packages]
    return Table("", ["node", "host", *titles, "devices", "free disk"], rows)


def _proxies_table(found: Inventory) -> Table:
    nodes = defaultdict(list)
    for node, facts in found.facts.items():
        for variable in facts["proxies"].items():
            nodes[variable].append(node)
    rows = [
        (name, value, "every node" if where == found.nodes else listed(where, most=4))
        for (name, value), where in nodes.items()
    ]
    return Table("", ("proxy variable", "value", "set on"), rows)
