"""What each of nbcluster's cells has shown, for a page that missed it.

JupyterLab forgets a cell's execution when the page is closed or reloaded, and drops its later
output. No hook sees all of a cell's output, so we read it as the kernel sends it.
"""

import logging
import re
import threading
from dataclasses import dataclass, field
from typing import Any

from nbcluster.notebook.panel.channel import LIVE_MIME
from nbcluster.notebook.panel.terminal import screen_text
from nbcluster.protocol.terminal import drop_overwritten

logger = logging.getLogger(__name__)

MOST_CELLS = 30
MOST_OUTPUTS = 500
MOST_CHARACTERS = 4_000_000
MOST_STREAM_CHARACTERS = 500_000

_USES_A_MAGIC = re.compile(r"""%cluster\b|_magic\(["']cluster""")
_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}
_LEFT_OUT = {
    "output_type": "display_data",
    "data": {"text/plain": "[Earlier output is left out here; %cluster logs shows it.]"},
    "metadata": {},
}


@dataclass
class _Output:
    content: dict[str, Any]
    display_id: str | None = None
    # The transcript's version when it last changed.
    version: int = 0
    size: int = 0

    @property
    def is_live_panel(self) -> bool:
        return LIVE_MIME in self.content.get("data", ())


@dataclass
class Transcript:
    """The outputs of one execution, as a notebook would hold them."""

    request: str
    # The connection that asked for it, and so gets its output from Jupyter.
    client: str
    # The cell's number, once it has ended.
    count: int | None = None
    version: int = 1
    # The last version that some page has shown.
    seen: int = 0
    outputs: list[_Output] = field(default_factory=list)
    clear_is_due: bool = False

    def take(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "execute_reply":
            self.count, self.version = content.get("execution_count", 0), self.version + 1
        elif kind == "clear_output":
            self.clear_is_due = content["wait"]
            self.outputs, self.version = self.outputs if content["wait"] else [], self.version + 1
        elif kind in _FIELDS:
            if self.clear_is_due:
                self.outputs, self.clear_is_due = [], False
            output = {"output_type": kind} | {key: content[key] for key in _FIELDS[kind]}
            self._add(_Output(output, _display_id(content)))

    def update(self, content: dict[str, Any]) -> None:
        for output in self.outputs:
            if output.display_id and output.display_id == _display_id(content):
                output.content |= {key: content[key] for key in _FIELDS["display_data"]}
                self._stamp(output)

    def since(self, version: int) -> list[dict[str, Any] | None]:
        """None stands for an output that is as it was."""
        return [_shown(each.content) if each.version > version else None for each in self.outputs]

    def _add(self, output: _Output) -> None:
        last = self.outputs[-1] if self.outputs else None
        if last and "name" in output.content and last.content.get("name") == output.content["name"]:
            lines, newline, open_line = last.content["text"].rpartition("\n")
            text = lines + newline + drop_overwritten(open_line + output.content["text"])
            last.content["text"] = text[-MOST_STREAM_CHARACTERS:]
        else:
            self.outputs.append(last := output)
        self._stamp(last)
        if len(self.outputs) > MOST_OUTPUTS or sum(o.size for o in self.outputs) > MOST_CHARACTERS:
            self._drop_older_half()

    def _drop_older_half(self) -> None:
        half = len(self.outputs) // 2 or 1
        panels = [each for each in self.outputs[:half] if each.is_live_panel]
        self.outputs = [*panels, _Output(_LEFT_OUT), *self.outputs[half:]]
        for each in self.outputs:
            each.version = self.version

    def _stamp(self, output: _Output) -> None:
        output.version = self.version = self.version + 1
        output.size = len(output.content.get("text") or str(output.content))


class Transcripts:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._lock = threading.RLock()
        # Oldest first.
        self._by_cell: dict[str, Transcript] = {}

    def install(self) -> None:
        send = self._kernel.session.send

        def send_and_note(*arguments: Any, **keywords: Any) -> Any:
            if sent := send(*arguments, **keywords):
                try:
                    self.note(sent)
                except Exception:
                    # The kernel's own sending must never fail for our sake.
                    logger.debug("An output could not be kept", exc_info=True)
            return sent

        self._kernel.session.send = send_and_note
        # The cell that loads nbcluster may go on to use it.
        self._begin()

    def note(self, sent: dict[str, Any]) -> None:
        kind, content = sent["header"]["msg_type"], sent["content"]
        with self._lock:
            if kind == "execute_input":
                self._begin()
            for transcript in self._by_cell.values():
                if kind == "update_display_data":
                    transcript.update(content)
                elif transcript.request == sent["parent_header"].get("msg_id"):
                    transcript.take(kind, content)

    def describe(self) -> list[dict[str, Any]]:
        with self._lock:
            return [
                {key: getattr(each, key) for key in ("request", "client", "count", "version")}
                | {
                    "cell": cell,
                    "seen": each.seen == each.version,
                    "live": each.count is None or any(o.is_live_panel for o in each.outputs),
                }
                for cell, each in self._by_cell.items()
            ]

    def outputs(self, request: str, since: int) -> dict[str, Any] | None:
        with self._lock:
            if not (found := self._find(request)):
                return None
            changes = {"since": since, "version": found.version, "outputs": found.since(since)}
            return {"type": "outputs", "request": request, "count": found.count, **changes}

    def mark_seen(self, request: str, version: int) -> None:
        with self._lock:
            if found := self._find(request):
                found.seen = version

    def _find(self, request: str) -> Transcript | None:
        return next((each for each in self._by_cell.values() if each.request == request), None)

    def _begin(self) -> None:
        request = self._kernel.get_parent("shell")
        cell, header = request.get("metadata", {}).get("cellId"), request.get("header", {})
        self._by_cell.pop(cell, None)
        if cell and _USES_A_MAGIC.search(request["content"].get("code", "")):
            self._by_cell[cell] = Transcript(header["msg_id"], header["session"])
            for old in list(self._by_cell)[:-MOST_CELLS]:
                del self._by_cell[old]


def _display_id(content: dict[str, Any]) -> str | None:
    found: str | None = (content.get("transient") or {}).get("display_id")
    return found


def _shown(output: dict[str, Any]) -> dict[str, Any]:
    return output | {"text": screen_text(output["text"])} if "text" in output else dict(output)
