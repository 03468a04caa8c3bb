"""The `nbcluster` command. Each subcommand imports what it needs, so that --help is quick."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from nbcluster.protocol.durations import duration, spell
from nbcluster.protocol.errors import ClusterError

_FILE = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65535)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ClusterError as error:
            raise click.ClickException(str(error)) from None


def _duration(context: click.Context, flag: click.Parameter, text: str | None) -> str | None:
    return None if text is None else spell(duration(flag.opts[0], text))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nbcluster")
def main() -> None:
    """Share a few machines among many notebooks.

    Run `serve` on one machine and `join` on each that is to train. Hand the cluster file to
    the users, who run `%cluster connect FILE` in their notebooks.
    """


@main.command()
@click.argument("file", type=_FILE, default="cluster.json")
@click.option("--host", help="The address to listen on. Default: this machine's on its network.")
@click.option("--port", type=_PORT, metavar="PORT", help="Default: 8786. 0 takes a free one.")
@click.option(
    "--advertise", metavar="HOST[:PORT]", help="What others dial, if a router is in between."
)
@click.option("--most-workers", type=click.IntRange(1), metavar="N", help="For one run.")
@click.option("--longest-run", callback=_duration, metavar="TIME", help="Such as 10m.")
@click.option("--longest-pause", callback=_duration, metavar="TIME", help="Such as 90s.")
def serve(
    file: Path, host: str | None, port: int | None, advertise: str | None, **limits: object
) -> None:
    """Start a scheduler, and write its cluster FILE.

    FILE is cluster.json by default. Whoever has it can run code on the cluster, and nobody
    else gets in. If it exists, its key and address are used again, so that copies stay valid.
    A run that passes a time limit is stopped, and has a minute to return its model.
    """
    from nbcluster import settings
    from nbcluster.cli import serve

    settings.check()
    given = {name.replace("_", "-"): value for name, value in limits.items() if value is not None}
    asyncio.run(serve.serve(file, host, port, advertise, given))


@main.command()
@click.argument("file", type=_FILE)
@click.option("--host", help="The address to listen on. Default: the one facing the scheduler.")
@click.option("--port", type=_PORT, default=0, metavar="PORT", help="Default: a free one.")
def join(file: Path, host: str | None, port: int) -> None:
    """Make this machine a worker of FILE's cluster.

    It waits for the scheduler, and joins again whenever it has been cut off.
    """
    from nbcluster import settings
    from nbcluster.cli import join

    settings.check()
    join.join(file, host, port)


@main.command()
@click.argument("file", type=_FILE)
def status(file: Path) -> None:
    """Show the workers, everyone's runs and the queue."""
    from nbcluster.cli import status

    click.echo(status.status(file))


@main.command()
@click.argument("file", type=_FILE, required=False)
def doctor(file: Path | None) -> None:
    """Check this machine and, with FILE, the cluster.

    Each failure comes with its fix, and makes the exit status 1.
    """
    from nbcluster.cli import status
    from nbcluster.client.doctor import examine

    with ExitStack() as stack:
        client = stack.enter_context(status.client_for(file)) if file else None
        report = examine(client, here="this machine")
    click.echo(str(report))
    raise SystemExit(0 if report.ok else 1)
