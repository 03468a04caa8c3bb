"""What each `%cluster` subcommand does."""

import contextlib
import os
import re
import shlex
from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster.client.cluster import Cluster
from nbcluster.client.connect.connection import SchedulerLostError
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.connecting import connect, connecting, current
from nbcluster.client.options import suggestion
from nbcluster.client.run import all_runs
from nbcluster.client.run.handle import Run
from nbcluster.client.run.record import RunRecord
from nbcluster.client.tables import Table, counted
from nbcluster.notebook.follow import sweeping
from nbcluster.notebook.follow.controls import steer_and_report
from nbcluster.notebook.follow.waiting import in_kernel, shows_widgets
from nbcluster.notebook.magics import doctor, launching
from nbcluster.notebook.magics.arguments import Parser, subcommand_parsers
from nbcluster.notebook.views import live_all_runs
from nbcluster.notebook.views.all_runs import Room
from nbcluster.notebook.views.tables import earlier_runs_table, runs_table, workers_table
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import State
from nbcluster.protocol.summary import RunSummary
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.remote_values import RemoteValue

MOST_EARLIER_RUNS = 20

_NOT_CONNECTED = "Not connected. `%cluster connect` starts local workers."
_OTHERS = "Other notebooks have {} in progress or in line; `%cluster status --all` shows them."
_EARLIER = "{} of {} from other or earlier kernels; `%cluster attach RUN` brings one here."
_SETTINGS = {"epochs": int, "learning_rate": float}


def all_parsers() -> dict[str, Parser]:
    """A parser may name its own `handler(shell, given)`; else it is a method of `Subcommands`."""
    return subcommand_parsers() | launching.parsers() | doctor.parsers()


def _connected() -> Cluster:
    if cluster := current():
        return cluster
    raise ClusterError(_NOT_CONNECTED)


def _run(name: str | None) -> Run:
    return _connected()._find_run(name)


def _held_runs(cluster: Cluster) -> list[RunSummary]:
    """A lost scheduler holds none."""
    try:
        return cluster._connection.summaries()
    except SchedulerLostError:
        return []


def runs_elsewhere(cluster: Cluster) -> list[RunSummary]:
    """Those of other kernels, past or present."""
    return _elsewhere(cluster, _held_runs(cluster))


def _elsewhere(cluster: Cluster, runs: list[RunSummary]) -> list[RunSummary]:
    here = {run._id for run in cluster.runs()}
    return [run for run in runs if run.id not in here and run.kernel != cluster._connection.kernel]


def _stop_elsewhere(cluster: Cluster, name: str) -> None:
    connection, user = cluster._connection, cluster._user
    runs = connection.summaries()
    if trials := all_runs.trials_of(runs, name, user):
        stopped = all_runs.stop_with_sweeps(connection, trials, user)
        print(f"Stopping {counted(stopped, 'trial')} of {name}, which will begin no more.")
        return
    run = all_runs.find_live(runs, name, user)
    label = all_runs.labels(runs)[run.id]
    if run.state.ended:
        print(f"{label} has already ended.")
    else:
        all_runs.stop(connection, run, user)
        print(f"Stopping {label}. Its results go to its own notebook.")


def _is_file(path: str) -> bool:
    # Path's own raise for a long name, and for an unknown ~user.
    return os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113


def _resize_local(workers: int) -> None:
    """Rather than start a second cluster beside it."""
    if (cluster := current()) and isinstance(cluster._nodes, LocalNodes):
        with contextlib.suppress(SchedulerLostError):
            if len(cluster._connection.workers()) != workers:
                cluster.scale(workers)


def _copy_record(run: Run) -> RunRecord:
    """The run's own record goes on changing, in another thread."""
    record = RunRecord(run.name)
    for event in run._events_from(0):
        record.apply(event)
    return record


class Subcommands:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._namespace: dict[str, Any] = shell.user_ns

    def connect(self, given: Namespace) -> None:
        launching.refuse_to_abandon()
        named = " ".join(given.target)
        if given.target[1:] and _is_file(given.target[0]) and not _is_file(named):
            name = shlex.quote(" ".join(given.target[1:]))
            raise UsageError(f"Only flags may follow the file. For your name, write --user {name}")
        target = self._namespace.get(named, named) if given.target else None
        with connecting:
            if target is None and given.workers:
                _resize_local(given.workers)
            cluster = connect(target, given.workers, given.user)
        display(workers_table(cluster))

    def disconnect(self, given: Namespace) -> None:
        cluster = current()
        if cluster:
            cluster.close()
        print("Disconnected." if cluster else "Not connected.")

    def status(self, given: Namespace) -> None:
        if (cluster := current()) is None:
            display(Table(_NOT_CONNECTED))
        elif given.all and in_kernel(self._shell):
            live_all_runs.show(cluster)
        elif given.all:
            display(Room(cluster._connection).table())
        else:
            display(workers_table(cluster))
            if live := [run for run in cluster.runs() if not run.state.ended]:
                display(runs_table(f"{counted(len(live), 'run')} in progress.", live))
            if others := [run for run in runs_elsewhere(cluster) if not run.state.ended]:
                display(Table(_OTHERS.format(counted(len(others), "run"))))

    def runs(self, given: Namespace) -> None:
        cluster = _connected()
        runs = cluster.runs()
        display(runs_table(f"{counted(len(runs), 'run')}.", runs))
        held = _held_runs(cluster)
        if earlier := [run for run in _elsewhere(cluster, held) if run.user == cluster._user]:
            caption = _EARLIER.format(counted(len(earlier), "run"), cluster._user)
            if len(earlier) > MOST_EARLIER_RUNS:
                caption += f" These are the latest {MOST_EARLIER_RUNS}."
            # Of all, since a run that is not shown may have the same name.
            labels = all_runs.own_labels(held, cluster._user)
            display(earlier_runs_table(caption, earlier[-MOST_EARLIER_RUNS:], labels))

    def logs(self, given: Namespace) -> None:
        run = _run(given.run)
        text = drop_overwritten(run.logs(given.rank)).removesuffix("\n")
        print(text or f"Rank {given.rank} of {run.name} has printed nothing.")

    def pull(self, given: Namespace) -> None:
        for name in ",".join(given.names).replace(",", " ").split():
            if name not in self._namespace:
                raise ClusterError(f"There is no variable `{name}`.")
            if isinstance(value := self._namespace[name], RemoteValue):
                self._namespace[name] = _connected()._pull(name, value, self._namespace)
            else:
                print(f"`{name}` is already in the notebook.")

    def compare(self, given: Namespace) -> None:
        # Here, because the other subcommands never need the widget libraries.
        from nbcluster.notebook.panel.comparison import MOST_RUNS, Comparison

        runs = list(dict.fromkeys(map(_run, given.runs)))
        if len(runs) > MOST_RUNS:
            raise UsageError(f"At most {MOST_RUNS} runs can be compared, not {len(runs)}.")
        if bare := [run.name for run in runs if not run._record.series]:
            raise ClusterError(f"There are no curves in {', '.join(bare)}.")
        runs = runs or [run for run in _connected().runs() if run._record.series]
        if not runs:
            raise ClusterError("No run has curves yet. Train a model in a %%cluster cell.")
        if len(runs) > MOST_RUNS:
            print(f"The latest {MOST_RUNS} of {len(runs)} runs; name others to see them.")
        comparison = Comparison([_copy_record(run) for run in runs[-MOST_RUNS:]])
        if in_kernel(self._shell):
            data, metadata = comparison.output(interactive=shows_widgets(self._shell))
            display(data, metadata=metadata, raw=True)
        else:
            print(comparison.text())

    def pause(self, given: Namespace) -> None:
        if (run := _run(given.run)).state is State.PAUSED:
            print(f"{run.name} is already paused.")
        else:
            steer_and_report(run, run.pause, state=State.PAUSED)

    def resume(self, given: Namespace) -> None:
        if (run := _run(given.run)).state is State.PAUSED:
            steer_and_report(run, run.resume, state=State.RUNNING)
        else:
            run.resume()
            print(f"{run.name} will go on without pausing.")

    def step(self, given: Namespace) -> None:
        run = _run(given.run)
        run.step()
        print(f"{run.name} will pause at the end of an epoch.")

    def stop(self, given: Namespace) -> None:
        cluster, name = _connected(), " ".join(given.run) or None
        if given.all and name:
            raise UsageError("Give either a run or --all.")
        if given.all:
            connection = cluster._connection
            stopped = all_runs.stop_with_sweeps(connection, connection.summaries(), cluster._user)
            print(f"Stopping {counted(stopped, 'run')}." if stopped else "No run is in progress.")
        elif sweeping.stop(cluster, name):
            return
        elif name and not any(run.name == name for run in cluster.runs()):
            _stop_elsewhere(cluster, name)
        elif (run := _run(name)).state.ended:
            print(f"{run.name} has already ended.")
        else:
            steer_and_report(run, run.stop)

    def set(self, given: Namespace) -> None:
        words = [
            word.rstrip(",") for word in re.sub(r"\0?=\0?", "=", "\0".join(given.words)).split("\0")
        ]
        is_run = "=" not in words[0] or any(run.name == words[0] for run in _connected().runs())
        name = words.pop(0) if is_run else None
        values: dict[str, Any] = {}
        for key, _, text in (word.partition("=") for word in words):
            setting = key.replace("-", "_")
            if setting not in _SETTINGS:
                raise UsageError(f"{key!r} cannot be set. {suggestion(key, _SETTINGS)}")
            try:
                values[setting] = _SETTINGS[setting](text)
            except ValueError:
                example = "epochs=20" if setting == "epochs" else "learning_rate=1e-3"
                raise UsageError(
                    f"{text!r} is not a value for {key}. Write, say, {example}"
                ) from None
        run = _run(name)
        steer_and_report(run, lambda: run.set(**values), marks=len(values))
