"""The `nbcluster` command. Each subcommand imports what it needs, so that --help is quick."""

import inspect
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbcluster.client.flags import Flag, flag, flags_of, option
from nbcluster.protocol.durations import duration, spell
from nbcluster.protocol.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client

_FILE = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65535)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ClusterError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nbcluster")
def main() -> None:
    """Share a few machines among many notebooks.

    Run `serve` on one machine and `join` on each that is to train. Hand the cluster file to
    the users, who run `%cluster connect FILE` in their notebooks.
    """


def _command(function: Callable[..., None]) -> None:
    parameters = [_parameter(name, each) for name, each in flags_of(function).items()]
    name, about = function.__name__.lstrip("_"), inspect.getdoc(function)
    main.add_command(click.Command(name, callback=function, params=parameters, help=about))


def _parameter(name: str, declared: Flag) -> click.Parameter:
    def clean(context: click.Context, parameter: click.Parameter, value: object) -> object:
        return None if value is None else declared.clean(option(name), value)

    how = {"type": declared.parse, "required": declared.required, "callback": clean}
    how |= {} if declared.default is None else {"default": declared.default}
    if declared.positional:
        return click.Argument([name], **how)
    return click.Option([option(name)], help=declared.description, metavar=declared.metavar, **how)


def _client_of(file: Path) -> "AbstractContextManager[Client]":
    from nbcluster.client.connect.cluster_file import read_cluster_file
    from nbcluster.client.connect.dialing import client_of

    return client_of(read_cluster_file(file))


def _time(name: str, value: str) -> str:
    return spell(duration(name, value))


@_command
def _serve(
    file: Path = flag("to write", positional=True, parse=_FILE, default="cluster.json"),
    host: str | None = flag("The address to listen on. Default: this machine's on its network."),
    port: int | None = flag("Default: 8786. 0 takes a free one.", "PORT", parse=_PORT),
    advertise: str | None = flag("What others dial, if a router is in between.", "HOST[:PORT]"),
    most_workers: int | None = flag("For one run.", "N", parse=click.IntRange(1)),
    longest_run: str | None = flag("Such as 10m.", "TIME", _time),
    longest_pause: str | None = flag("Such as 90s.", "TIME", _time),
) -> None:
    """Start a scheduler, and write its cluster FILE.

    FILE is cluster.json by default. Whoever has it can run code on the cluster, and nobody
    else gets in. If it exists, its key and address are used again, so that copies stay valid.
    A run that passes a time limit is stopped, and has a minute to return its model.
    """
    from nbcluster.cli.serve import serve

    limits = {"most-workers": most_workers, "longest-run": longest_run}
    serve(file, host, port, advertise, limits | {"longest-pause": longest_pause})


@_command
def _join(
    file: Path = flag("a cluster file", positional=True, parse=_FILE, required=True),
    host: str | None = flag("The address to listen on. Default: the one facing the scheduler."),
    port: int = flag("Default: a free one.", "PORT", default=0, parse=_PORT),
) -> None:
    """Make this machine a worker of FILE's cluster.

    It waits for the scheduler, and joins again whenever it has been cut off.
    """
    from nbcluster.cli.join import join

    join(file, host, port)


@_command
def _status(
    file: Path = flag("a cluster file", positional=True, parse=_FILE, required=True),
) -> None:
    """Show the workers, everyone's runs and the queue."""
    from nbcluster.client.connect.connection import Connection
    from nbcluster.notebook.views.all_runs import AllRuns
    from nbcluster.notebook.views.tables import workers_table

    with _client_of(file) as client:
        connection = Connection(client, is_notebook=False)
        click.echo(f"{workers_table(connection)!r}\n\n{AllRuns(connection).table()!r}")


@_command
def _stop(
    file: Path = flag("a cluster file", positional=True, parse=_FILE, required=True),
    run: str = flag("a run or sweep", positional=True, required=True),
) -> None:
    """Stop a RUN or a sweep, named as `status` shows it.

    That is USER/NAME. Its training ends, and its results go to its own notebook.
    """
    from nbcluster.client.connect.connection import Connection
    from nbcluster.client.connecting import user_name
    from nbcluster.client.run.all_runs import stop_named

    with _client_of(file) as client:
        connection = Connection(client, is_notebook=False)
        listing = f"`nbcluster status {shlex.quote(str(file))}` lists everyone's."
        click.echo(stop_named(connection, run, user_name(None), listing))


@_command
def _doctor(file: Path | None = flag("a cluster file", positional=True, parse=_FILE)) -> None:
    """Check this machine and, with FILE, the cluster.

    Each failure comes with its fix, and makes the exit status 1.
    """
    from nbcluster.client.doctor import examine

    with _client_of(file) if file else nullcontext() as client:
        click.echo(str(report := examine(client)))
    raise SystemExit(0 if report.ok else 1)
