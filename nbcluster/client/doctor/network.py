"""Whether every worker reaches every other as the collectives would, and how fast."""

import secrets
from collections import defaultdict
from collections.abc import Iterator

from nbcluster.client.doctor import link_probes
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node, answers
from nbcluster.client.doctor.basics import Inventory, unanswered
from nbcluster.client.doctor.report import Finding, listed
from nbcluster.client.tables import Table
from nbcluster.cluster.versions import Fault

MEASURE_SECONDS = 1.0
# Well below what gigabit Ethernet gives, so that a healthy one never warns.
SLOW_BITS = 500e6

# The worker that calls, and the one that listens and then sends.
_Link = tuple[Node, Node]


def examine(asker: Asker, found: Inventory, patience: float) -> tuple[list[Finding], Table]:
    workers = [node for node in found.workers if node not in found.silent]
    trial = _Trial(asker, {node: found.facts[node]["ip"] for node in workers}, patience)
    rates = {}
    if len(workers) > 1:
        try:
            trial.listen()
            trial.greet()
            rates = trial.measure()
        finally:
            trial.close()
    rows = [(str(sender), str(taker), _speed(rate)) for (taker, sender), rate in rates.items()]
    return trial.findings, Table("", ("from", "to", "bandwidth"), rows)


class _Trial:
    def __init__(self, asker: Asker, hosts: dict[Node, str], patience: float) -> None:
        self.findings: list[Finding] = []
        self._asker, self._hosts, self._patience = asker, hosts, patience
        # A call may wait this long to connect and again to be answered, and still report in time.
        self._call_seconds = patience / 3
        self._token = secrets.token_hex(16)
        self._ports: dict[Node, int] = {}
        self._silent: set[Node] = set()
        self._broken: set[_Link] = set()

    def listen(self) -> None:
        # Long enough for every step. A port closes by itself then, even if this process is gone.
        lifetime = 5 * (self._patience + MEASURE_SECONDS)
        questions = {
            node: self._asker.run(node, link_probes.listen, self._token, lifetime)
            for node in self._hosts
        }
        for node, port in answers(questions, self._patience).items():
            if isinstance(port, NoAnswer):
                problem = f"It cannot open a port on {self._hosts[node]} ({port.reason})."
                fix = "Start it with `--host ADDRESS`, giving an address of its own machine."
                self.findings.append((node, Fault(True, problem, fix)))
            else:
                self._ports[node] = port

    def greet(self) -> None:
        others = {node: [peer for peer in self._ports if peer != node] for node in self._ports}
        questions = {
            node: self._asker.run(
                node,
                link_probes.greet,
                self._token,
                [(self._hosts[peer], self._ports[peer]) for peer in peers],
                self._call_seconds,
            )
            for node, peers in others.items()
        }
        callers = defaultdict(list)
        for node, reasons in answers(questions, self._patience).items():
            if isinstance(reasons, NoAnswer):
                self._silent.add(node)
                self.findings.append((node, unanswered(reasons)))
                continue
            for peer, reason in zip(others[node], reasons, strict=True):
                if reason:
                    self._broken.add((node, peer))
                    callers[peer, reason].append(node)
        for (peer, reason), nodes in callers.items():
            if peer not in self._silent:
                self.findings.append((peer, _unreachable(nodes, reason)))

    def measure(self) -> dict[_Link, float]:
        rates = {}
        ring = [node for node in self._ports if node not in self._silent]
        for links in rounds(ring):
            questions = {
                (taker, sender): self._asker.run(
                    taker,
                    link_probes.measure,
                    self._token,
                    self._hosts[sender],
                    self._ports[sender],
                    self._call_seconds,
                    MEASURE_SECONDS,
                )
                for taker, sender in links
                if (taker, sender) not in self._broken
            }
            for link, rate in answers(questions, self._patience + MEASURE_SECONDS).items():
                self.findings += self._judge(*link, rate)
                if not isinstance(rate, NoAnswer):
                    rates[link] = rate
        return dict(sorted(rates.items(), key=lambda item: ring.index(item[0][1])))

    def _judge(self, taker: Node, sender: Node, rate: float | NoAnswer) -> Iterator[Finding]:
        if isinstance(rate, NoAnswer):
            problem = f"Its link from {sender} could not be measured ({rate.reason})."
            yield taker, Fault(True, problem, "Check that both are still up, and examine again.")
        elif not rate:
            problem = f"It reaches {sender}, but no bulk data arrives from there."
            fix = "Check that both machines, and any tunnel between them, agree on the MTU."
            yield taker, Fault(True, problem, fix)
        elif 8 * rate < SLOW_BITS and self._hosts[taker] != self._hosts[sender]:
            problem = (
                f"It receives less than {_speed(SLOW_BITS / 8)} from another worker, so exchanging "
                "gradients may take longer than computing them."
            )
            fix = (
                "Start the workers with `--interface NAME` on a faster network, or train with "
                "`--sync-every K` or `--compress fp16`."
            )
            yield taker, Fault(False, problem, fix)

    def close(self) -> None:
        questions = {
            node: self._asker.run(node, link_probes.close, self._token, port)
            for node, port in self._ports.items()
        }
        answers(questions, self._call_seconds)


def rounds(ring: list[Node]) -> list[list[_Link]]:
    """The links of a ring, as an all-reduce uses, in at most three rounds for any size.

    No worker is in two links of one round, so that each link has the wire to itself.
    """
    links = list(zip(ring[1:] + ring[:1], ring, strict=True)) if len(ring) > 1 else []
    last = [links.pop()] if len(links) % 2 else []
    return [part for part in (links[::2], links[1::2], last) if part]


def _unreachable(callers: list[Node], reason: str) -> Fault:
    return Fault(
        True,
        f"It cannot be reached from {listed(callers, most=4)} ({reason}).",
        "Let the workers connect to one another on every TCP port: a run uses a fresh one. If its "
        "address is on the wrong network, start it with `--host ADDRESS` or `--interface NAME`.",
    )


def _speed(bytes_a_second: float) -> str:
    megabits = 8 * bytes_a_second / 1e6
    return f"{megabits / 1000:.1f} Gbit/s" if megabits >= 999.5 else f"{megabits:.3g} Mbit/s"
