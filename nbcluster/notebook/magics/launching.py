"""`%cluster start` and `%cluster scale`."""

import contextlib
import inspect
import shlex
import time
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster.client.connecting import connecting, current_session
from nbcluster.client.flags import count, flag, flags_of, suggestion
from nbcluster.launch.launcher import Launcher
from nbcluster.launch.starting import DRY_RUN, KINDS, Launch, OnProgress, launcher_of, prepare
from nbcluster.notebook.magics.arguments import Parser
from nbcluster.notebook.views.tables import workers_table
from nbcluster.protocol.durations import spell
from nbcluster.protocol.errors import ClusterError

# Every refresh of the line is a message to the browser, and a queue can take hours.
_SECONDS_TICK_UNTIL = 120


class StartParser(Parser):
    """Each kind has its own flags, and its module is loaded only when it is named."""

    def parse_words(self, words: list[str]) -> dict[str, Any]:
        if words and words[0] in ("-h", "--help"):
            self.print_help()
        if not words or words[0].startswith("-"):
            self.error(f"first say where to start workers: {', '.join(KINDS)}.")
        if (kind := words[0].lower()) not in KINDS:
            self.error(f"cannot start {words[0]!r}. {suggestion(kind, KINDS)}")
        return KindParser(kind).parse_words(words[1:]) | {"kind": kind}


class KindParser(Parser):
    def __init__(self, kind: str) -> None:
        launcher = launcher_of(kind)
        flags = flags_of(launcher) | {"dry_run": DRY_RUN}
        super().__init__(f"%cluster start {kind}", flags, inspect.getdoc(launcher))

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # So that a host may come after a flag. That call would read our `%` as a format.
        self.usage = self.format_usage().removeprefix("usage: ").replace("%", "%%")
        return self.parse_intermixed_args(args, namespace)


def start(
    shell: InteractiveShell,
    kind: str = flag(", ".join(KINDS), "KIND ...", positional=True, required=True),
    dry_run: bool = False,
    **flags: Any,
) -> None:
    """Launch workers, and connect. `%cluster start KIND --help` shows the flags."""
    launcher = prepare(kind, flags)
    if dry_run:
        print(launcher.dry_run())
        return
    with connecting, _progress_line() as on_progress:
        if (launch := _live_launch()) is None:
            (launch := Launch(launcher)).open(on_progress)
        elif _but_for_size(launch.launcher) == _but_for_size(launcher):
            # Run All must not launch a second cluster, nor lose hold of the first.
            launch.scale(launcher.workers, on_progress)
        else:
            raise ClusterError(
                "This notebook has already started a cluster, with other flags. "
                "`%cluster disconnect` stops it; then start the new one."
            )
    assert launch.session
    display(workers_table(launch.session.connection, launch.session.user))
    print(
        f"It stops at `%cluster disconnect`, {spell(launcher.time)} after its first worker joined, "
        f"or after {spell(launcher.idle)} with no notebook and no run."
    )
    if path := launch.launcher.rejoin_file():
        print(f"If this kernel dies, rejoin with: %cluster connect {shlex.quote(str(path))}")


def scale(
    shell: InteractiveShell,
    workers: str = flag("how many workers in all", "N", positional=True, required=True),
) -> None:
    """Grow or shrink a cluster that this notebook started."""
    if workers.strip() == "0":
        raise ClusterError("A cluster needs a worker. `%cluster disconnect` stops them all.")
    wanted = count("The number of workers", workers)
    if not (session := current_session()):
        raise ClusterError("There is no cluster to resize. `%cluster start` launches one.")
    if isinstance(session.nodes, Launch):
        with _progress_line() as on_progress:
            session.nodes.scale(wanted, on_progress)
    else:
        session.scale(wanted)
    display(workers_table(session.connection, session.user))


def refuse_to_abandon() -> None:
    """For `%cluster connect`, after which `%cluster disconnect` would not reach a launch."""
    if _live_launch():
        raise ClusterError(
            "This notebook is connected to a cluster that it started. `%cluster disconnect` "
            "stops it; then connect to another."
        )


def _live_launch() -> Launch | None:
    """One whose scheduler has ended is cleaned up."""
    if (session := current_session()) and isinstance(session.nodes, Launch):
        if session.nodes.is_up:
            return session.nodes
        session.close()
    return None


def _but_for_size(launcher: Launcher) -> tuple[type, dict[str, Any]]:
    names = flags_of(launcher).keys() - {"workers"}
    return type(launcher), {name: getattr(launcher, name) for name in names}


@contextlib.contextmanager
def _progress_line() -> Iterator[OnProgress]:
    """One line that is written over as the wait goes on."""
    began, shown = time.monotonic(), ""

    def show(text: str) -> None:
        nonlocal shown
        seconds = int(time.monotonic() - began)
        line = f"{text}, {spell(seconds if seconds < _SECONDS_TICK_UNTIL else seconds // 60 * 60)}"
        if line != shown:
            print(f"\r{line:{len(shown)}}", end="", flush=True)
            shown = line

    try:
        yield show
    except BaseException:
        # The last reason for waiting stays, above the error.
        print(end="\n" if shown else "")
        raise
    print(end=f"\r{'':{len(shown)}}\r" if shown else "")
