"""What an examination found, as plain text and as HTML."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nbcluster.client.doctor.asking import Node
from nbcluster.client.tables import Table, counted
from nbcluster.cluster.versions import Fault

Finding = tuple[Node, Fault]


def merge(findings: Iterable[Finding]) -> dict[Fault, list[Node]]:
    """Each fault once, with all the nodes that have it. Failures come first."""
    merged = defaultdict(list)
    for node, fault in sorted(findings, key=lambda finding: not finding[1].is_fatal):
        merged[fault].append(node)
    return merged


def listed(nodes: Sequence[Node], most: int | None = None) -> str:
    named = ", ".join(map(str, nodes[:most]))
    return f"{named} and {len(nodes) - most} more" if most and len(nodes) > most else named


@dataclass(repr=False)
class Report:
    subject: str
    findings: list[Finding]
    tables: list[Table] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing failed. Warnings do not count."""
        return not any(fault.is_fatal for _, fault in self.findings)

    def _verdict(self) -> str:
        kinds = [_kind(fault).lower() for fault in merge(self.findings)]
        counts = ", ".join(counted(kinds.count(kind), kind) for kind in dict.fromkeys(kinds))
        return f"Examined {self.subject}: {counts or 'no problems'}."

    def __repr__(self) -> str:
        entries = [
            f"{_kind(fault)} on {listed(nodes)}\n  {fault.problem}\n  Fix: {fault.fix}"
            for fault, nodes in merge(self.findings).items()
        ]
        tables = [repr(table) for table in self.tables if table.rows]
        return "\n\n".join([self._verdict(), *entries, *tables])

    def _repr_html_(self) -> str:
        entries = [
            f'<p style="border-left:4px solid {_colour(fault)};padding-left:8px">'
            f"<b>{_kind(fault)}</b> on {html.escape(listed(nodes))}<br>"
            f"{_prose(fault.problem)}<br><b>Fix:</b> {_prose(fault.fix)}</p>"
            for fault, nodes in merge(self.findings).items()
        ]
        tables = [table._repr_html_() for table in self.tables]
        body = "".join([f"<p>{html.escape(self._verdict())}</p>", *entries, *tables])
        # The classes keep MathJax from reading a path or a variable as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _kind(fault: Fault) -> str:
    return "Failure" if fault.is_fatal else "Warning"


def _colour(fault: Fault) -> str:
    return "var(--jp-error-color1,#d32f2f)" if fault.is_fatal else "var(--jp-warn-color1,#f57c00)"


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
