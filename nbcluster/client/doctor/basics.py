"""The checks that each node answers quickly: versions, disk, port filter and proxies."""

import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_bytes, parse_bytes

from nbcluster import settings
from nbcluster.client.doctor import probes
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node, answers
from nbcluster.client.doctor.report import Finding
from nbcluster.client.in_use import modules_in_use
from nbcluster.cluster import versions
from nbcluster.cluster.versions import Fault, Versions

LOW_DISK_BYTES = 2**30


@dataclass
class Inventory:
    """A node that gave no answer is missing from `versions` or `facts`."""

    here: Node
    nodes: list[Node]
    versions: dict[Node, Versions] = field(default_factory=dict)
    facts: dict[Node, dict[str, Any]] = field(default_factory=dict)
    silent: dict[Node, NoAnswer] = field(default_factory=dict)
    # The notebook's.
    framework: str = field(default_factory=lambda: modules_in_use()[0])

    @property
    def workers(self) -> list[Node]:
        return [node for node in self.nodes if node.is_worker]

    def trains(self, node: Node) -> bool:
        """A machine that is examined alone is examined as the worker that it would be."""
        return node.is_worker or self.nodes == [node]


def take_inventory(asker: Asker, here: Node, others: list[Node], seconds: float) -> Inventory:
    found = Inventory(here, [here, *others])
    questions = {(node, "versions"): asker.versions(node) for node in others}
    questions |= {(node, "facts"): asker.run(node, probes.facts) for node in found.nodes}
    found.versions[here] = versions.installed()
    for (node, topic), answer in answers(questions, seconds).items():
        if isinstance(answer, NoAnswer):
            found.silent.setdefault(node, answer)
        elif topic == "versions":
            found.versions[node] = versions.read(answer)
        else:
            found.facts[node] = answer
    return found


def unanswered(answer: NoAnswer, *, is_fatal: bool = True) -> Fault:
    return Fault(
        is_fatal,
        f"It could not be examined ({answer.reason}).",
        "Check that its machine is up, reachable and not out of memory, or restart it.",
    )


def quick_findings(found: Inventory) -> Iterator[Finding]:
    """Those that are worth a word at every connect."""
    ours = found.versions[found.here]
    us = "the notebook" if found.here.role == "notebook" else found.here.role
    for node, theirs in found.versions.items():
        faults = list(versions.core_faults(theirs, ours, us))
        if found.trains(node):
            faults += versions.framework_faults(theirs, ours, us, found.framework)
        yield from ((node, fault) for fault in faults)
    for node, facts in found.facts.items():
        yield from ((node, fault) for fault in _disk_faults(node, facts))
        is_windows = found.versions.get(node, {}).get("system") == "Windows"
        if found.trains(node) and facts["unfiltered"] and not is_windows:
            yield node, _unfiltered(facts["unfiltered"])
    yield from _loopback_findings(found)


def _another_disk(node: Node) -> str:
    how = "`--local-directory FOLDER`" if node.is_worker else "DASK_TEMPORARY_DIRECTORY=FOLDER"
    return f"start it with {how} on another disk"


def _disk_faults(node: Node, facts: dict[str, Any]) -> Iterator[Fault]:
    if facts["unwritable"]:
        yield Fault(
            True,
            f"It cannot write to {facts['folder']} ({facts['unwritable']}).",
            f"Make that folder writable, or {_another_disk(node)}.",
        )
    elif facts["free"] < LOW_DISK_BYTES:
        yield Fault(
            False,
            f"Only {format_bytes(facts['free'])} is free in {facts['folder']}, where inputs and "
            "results are kept.",
            f"Free some space, or {_another_disk(node)}.",
        )


def _unfiltered(reason: str) -> Fault:
    return Fault(
        False,
        f"It cannot fence a run's collective port ({reason}). Once it has trained with "
        "other workers, anyone who can reach that port can run code there.",
        "Keep other machines out with a firewall or a network policy, or run it on Linux "
        "outside a sandbox.",
    )


def _loopback_findings(found: Inventory) -> Iterator[Finding]:
    workers = {node: facts for node, facts in found.facts.items() if node.is_worker}
    if len({facts["host"] for facts in workers.values()}) < 2:
        return
    fault = Fault(
        False,
        "It has a loopback address, so workers on other machines cannot train with it.",
        "Start it with `--host ADDRESS` or `--interface NAME` of the network that they share.",
    )
    yield from ((node, fault) for node, facts in workers.items() if is_loopback(facts["ip"]))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def further_findings(found: Inventory) -> Iterator[Finding]:
    """Those that matter only to some cells, so that connect keeps quiet about them."""
    our_proxies = _proxies(found.facts.get(found.here, {}))
    for node, facts in found.facts.items():
        if node.address or found.trains(node):
            yield from ((node, fault) for fault in _cache_faults(node, facts))
        if node.is_worker and our_proxies and not _proxies(facts):
            problem = (
                f"It has no proxy variable, unlike {found.here}, so a download in a cell may "
                "fail there."
            )
            fix = f"If it needs the proxy too, start it with {' and '.join(our_proxies)} set."
            yield node, Fault(False, problem, fix)
        for name, value in facts["proxies"].items():
            if facts["proxies"].get(name.lower(), value) != value:
                problem = f"{name} and {name.lower()} differ, and programs disagree on which wins."
                yield node, Fault(False, problem, "Give both the same value, or unset one.")


def _cache_faults(node: Node, facts: dict[str, Any]) -> Iterator[Fault]:
    setting = str(settings.get("cache") if facts["cache"] is None else facts["cache"])
    try:
        cache = parse_bytes(setting)
    except ValueError:
        problem = f"Its setting nbcluster.cache is {setting!r}, which is not a size."
        yield Fault(True, problem, 'Write, say, "16 GB", and restart it.')
        return
    if LOW_DISK_BYTES <= facts["free"] < cache:
        yield Fault(
            False,
            f"Its cache may grow to {format_bytes(cache)}, but {facts['folder']} has only "
            f"{format_bytes(facts['free'])} free.",
            f"Lower DASK_NBCLUSTER__CACHE there, or {_another_disk(node)}.",
        )


def _proxies(facts: dict[str, Any]) -> list[str]:
    return [name for name in facts.get("proxies", ()) if name.lower() != "no_proxy"]
