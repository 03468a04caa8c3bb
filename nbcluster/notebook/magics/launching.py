"""`%cluster start` and `%cluster scale`."""

import contextlib
import dataclasses
import inspect
import shlex
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster.client.cluster import Cluster
from nbcluster.client.connecting import connecting, current
from nbcluster.client.options import suggestion
from nbcluster.launch.flags import count, switch
from nbcluster.launch.launcher import KINDS, Launcher, launcher_of, option
from nbcluster.launch.starting import Launch, OnProgress, prepare
from nbcluster.notebook.magics.arguments import Parser
from nbcluster.notebook.views.tables import workers_table
from nbcluster.protocol.durations import duration, spell
from nbcluster.protocol.errors import ClusterError

# Every refresh of the line is a message to the browser, and a queue can take hours.
_SECONDS_TICK_UNTIL = 120


class _StartParser(Parser):
    """Each kind has its own flags, and its module is loaded only when it is named."""

    def __init__(self) -> None:
        description = "Launch workers, and connect. `%cluster start KIND --help` shows the flags."
        super().__init__("%cluster start", description)
        self.add_argument("kind", metavar="KIND ...", help=", ".join(KINDS))

    def parse_words(self, words: list[str]) -> Namespace:
        if words and words[0] in ("-h", "--help"):
            self.print_help()
        if not words or words[0].startswith("-"):
            self.error(f"first say where to start workers: {', '.join(KINDS)}.")
        if (kind := words[0].lower()) not in KINDS:
            self.error(f"cannot start {words[0]!r}. {suggestion(kind, KINDS)}")
        return kind_parser(kind).parse_words(words[1:])


class _KindParser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # So that a host may come after a flag. That call would read our `%` as a format.
        self.usage = self.format_usage().removeprefix("usage: ").replace("%", "%%")
        return self.parse_intermixed_args(args, namespace)


def kind_parser(kind: str) -> Parser:
    launcher = launcher_of(kind)
    parser = _KindParser(f"%cluster start {kind}", inspect.getdoc(launcher))
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(launcher)}
    for name, flag in launcher.flags().items():
        description, default = flag.description.replace("%", "%%"), defaults[name]
        if default:
            description += f"; default: {spell(default) if flag.check is duration else default}"
        names = ["-n", "--workers"] if name == "workers" else [option(name)]
        if flag.positional:
            parser.add_argument(name, nargs="+", metavar=flag.metavar, help=description)
        elif flag.check is switch:
            parser.add_argument(*names, action="store_true", help=description)
        else:
            action = "append" if flag.repeats else "store"
            parser.add_argument(*names, action=action, metavar=flag.metavar, help=description)
    parser.add_argument("--dry-run", action="store_true", help="only print what it would submit")
    parser.set_defaults(handler=_start, kind=kind)
    return parser


def parsers() -> dict[str, Parser]:
    scale = Parser("%cluster scale", "Grow or shrink a cluster that this notebook started.")
    scale.add_argument("workers", metavar="N", help="how many workers in all")
    scale.set_defaults(handler=_scale)
    return {"start": _StartParser(), "scale": scale}


def _start(shell: InteractiveShell, given: Namespace) -> None:
    flags = {name: getattr(given, name) for name in launcher_of(given.kind).flags()}
    launcher = prepare(given.kind, flags)
    if given.dry_run:
        print(launcher.dry_run())
        return
    with connecting, _progress_line() as on_progress:
        cluster = _started_already(launcher, on_progress) or Launch(launcher).open(on_progress)
    assert isinstance(cluster._nodes, Launch)
    display(workers_table(cluster))
    print(
        f"It stops at `%cluster disconnect`, {spell(launcher.time)} after its first worker joined, "
        f"or after {spell(launcher.idle)} with no notebook and no run."
    )
    if path := cluster._nodes.launcher.rejoin_file():
        print(f"If this kernel dies, rejoin with: %cluster connect {shlex.quote(str(path))}")


def refuse_to_abandon() -> None:
    """For `%cluster connect`, after which `%cluster disconnect` would not reach a launch."""
    cluster = current()
    if cluster and isinstance(cluster._nodes, Launch):
        if cluster._nodes.is_up:
            raise ClusterError(
                "This notebook is connected to a cluster that it started. `%cluster disconnect` "
                "stops it; then connect to another."
            )
        cluster.close()


def _started_already(launcher: Launcher, on_progress: OnProgress) -> Cluster | None:
    """Run All must not launch a second cluster, nor lose hold of the first."""
    cluster = current()
    if not cluster or not isinstance(launch := cluster._nodes, Launch):
        return None
    if not launch.is_up:
        cluster.close()
        return None
    if _but_for_size(launch.launcher) != _but_for_size(launcher):
        raise ClusterError(
            "This notebook has already started a cluster, with other flags. "
            "`%cluster disconnect` stops it; then start the new one."
        )
    launch.scale(launcher.workers, on_progress)
    return cluster


def _but_for_size(launcher: Launcher) -> tuple[type, dict[str, Any]]:
    names = launcher.flags().keys() - {"workers"}
    return type(launcher), {name: getattr(launcher, name) for name in names}


def _scale(shell: InteractiveShell, given: Namespace) -> None:
    if given.workers.strip() == "0":
        raise ClusterError("A cluster needs a worker. `%cluster disconnect` stops them all.")
    workers = count("The number of workers", given.workers)
    if not (cluster := current()):
        raise ClusterError("There is no cluster to resize. `%cluster start` launches one.")
    if isinstance(cluster._nodes, Launch):
        with _progress_line() as on_progress:
            cluster._nodes.scale(workers, on_progress)
    else:
        cluster.scale(workers)
    display(workers_table(cluster))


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
