"""The subcommands that show runs, and fetch what they have made."""

from collections.abc import Sequence
from itertools import islice

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster.client.connecting import current_session
from nbcluster.client.flags import flag
from nbcluster.client.run import all_runs, storing
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.client.stored import finding
from nbcluster.client.stored.handle import Recollection, StoredRun
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.client.tables import counted
from nbcluster.notebook.follow.work import shows_widgets
from nbcluster.notebook.magics.clusters import connected
from nbcluster.notebook.shell import in_kernel
from nbcluster.notebook.views.stored_runs import stored_runs_table
from nbcluster.notebook.views.tables import earlier_runs_table, runs_table
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.remote_values import RemoteValue

MOST_EARLIER_RUNS, MOST_STORED_RUNS = 20, 30
RUN = flag("default: the latest", "RUN", positional=True)

_EARLIER = "{} of {} from other or earlier kernels; `%cluster attach RUN` brings one here."


def runs(shell: InteractiveShell) -> None:
    """List this notebook's runs, yours from earlier kernels, and those that are stored."""
    storing.flush_all()
    session, stored = current_session(), finding.everything()
    if session:
        _show_held(session)
    if stored or not session:
        caption = f"{counted(len(stored), 'stored run')} under {LOG_ROOT}."
        if len(stored) > MOST_STORED_RUNS:
            caption += f" These are the latest {MOST_STORED_RUNS}."
        display(stored_runs_table(caption, stored[-MOST_STORED_RUNS:]))


def _show_held(session: Session) -> None:
    display(runs_table(f"{counted(len(session.runs), 'run')}.", session.runs))
    held = session.held_runs()
    if earlier := [run for run in session.elsewhere(held) if run.user == session.user]:
        caption = _EARLIER.format(counted(len(earlier), "run"), session.user)
        if len(earlier) > MOST_EARLIER_RUNS:
            caption += f" These are the latest {MOST_EARLIER_RUNS}."
        # Of all, since a run that is not shown may have the same name.
        labels = all_runs.own_labels(held, session.user)
        display(earlier_runs_table(caption, earlier[-MOST_EARLIER_RUNS:], labels))


def attach(shell: InteractiveShell, run: str | None = RUN) -> RunTracker:
    """Rejoin a run that an earlier kernel started."""
    if (session := current_session()) is None:
        raise ClusterError("Not connected. First `%cluster connect` to the run's cluster.")
    return session.attach(run, shell.user_ns, in_place=True)


def logs(
    shell: InteractiveShell,
    run: str | None = RUN,
    rank: int = flag("default: 0", "R", default=0, parse=int),
) -> None:
    """Show what a rank printed."""
    named = connected().find_run(None) if run is None else _own_or_stored(run)
    found = run_handle(named) if isinstance(named, RunTracker) else StoredRun(named)
    text = drop_overwritten(found.logs(rank)).removesuffix("\n")
    print(text or f"Rank {rank} of {found.name} has printed nothing.")


def pull(
    shell: InteractiveShell,
    names: Sequence[str] = flag("variables", "NAME", positional=True, many=True, required=True),
) -> None:
    """Fetch values that stayed on the workers."""
    namespace = shell.user_ns
    for name in ",".join(names).replace(",", " ").split():
        if name not in namespace:
            raise ClusterError(f"There is no variable `{name}`.")
        if isinstance(value := namespace[name], RemoteValue):
            namespace[name] = connected().pull(name, value, namespace)
        else:
            print(f"`{name}` is already in the notebook.")


def compare(
    shell: InteractiveShell,
    runs: Sequence[str] = flag(
        "default: the latest that have curves or are in progress", "RUN", positional=True, many=True
    ),
) -> None:
    """Lay the curves of several runs over each other."""
    # Here, because the other subcommands draw nothing.
    from nbcluster.notebook.panel.comparison import MOST_RUNS, Comparison

    chosen = list(dict.fromkeys(map(_own_or_stored, dict.fromkeys(runs))))
    if len(chosen) > MOST_RUNS:
        raise UsageError(f"At most {MOST_RUNS} runs can be compared, not {len(chosen)}.")
    if bare := [run.name for run in chosen if not _may_have_curves(run)]:
        raise ClusterError(f"There are no curves in {', '.join(bare)}.")
    if not (chosen := chosen or _with_curves(MOST_RUNS)):
        raise ClusterError("No run has curves yet. Train a model in a %%cluster cell.")
    if len(chosen) > MOST_RUNS:
        print(f"The latest {MOST_RUNS} of {len(chosen)} runs; name others to see them.")
    comparison = Comparison(chosen[-MOST_RUNS:])
    if shows_widgets(shell):
        comparison.follow()
    elif in_kernel(shell):
        data, metadata = comparison.picture()
        display(data, metadata=metadata, raw=True)
    else:
        print(comparison.text())


def _own_or_stored(name: str) -> RunTracker | Recollection:
    session = current_session()
    if session and any(run.name == name for run in session.runs):
        return session.find_run(name)
    try:
        return Recollection(finding.find(name))
    except finding.NotFoundError:
        if session and (session.runs or not finding.everything()):
            # Its message suggests one of this kernel's names, or to attach.
            return session.find_run(name)
        raise


def _with_curves(most: int) -> list[RunTracker | Recollection]:
    """This kernel's, or if it has none the latest stored."""
    session = current_session()
    if own := list(filter(_may_have_curves, session.runs if session else [])):
        return [*own]
    latest = filter(_may_have_curves, map(Recollection, reversed(finding.everything())))
    return [*reversed(list(islice(latest, most)))]


def _may_have_curves(run: RunTracker | Recollection) -> bool:
    return not run.record.state.ended or bool(run.record.series)
