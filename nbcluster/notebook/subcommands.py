"""What each `%cluster` subcommand does."""

import re
from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from nbcluster.client.cluster import Cluster
from nbcluster.client.connecting import connect, current
from nbcluster.client.options import suggestion
from nbcluster.client.run import Run
from nbcluster.notebook.tables import Table, counted, runs_table, workers_table
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.kept import KeptValue

_NOT_CONNECTED = "Not connected. `%cluster connect` starts local workers."
_SETTINGS = {"epochs": int, "learning_rate": float}


def _connected() -> Cluster:
    if cluster := current():
        return cluster
    raise ClusterError(_NOT_CONNECTED)


def _run(name: str | None) -> Run:
    return _connected()._find_run(name)


class Subcommands:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def connect(self, given: Namespace) -> None:
        target = self._namespace.get(given.target, given.target)
        display(workers_table(connect(target, given.workers, given.user)))

    def disconnect(self, given: Namespace) -> None:
        cluster = current()
        if cluster:
            cluster.close()
        print("Disconnected." if cluster else "Not connected.")

    def status(self, given: Namespace) -> None:
        cluster = current()
        display(workers_table(cluster) if cluster else Table(_NOT_CONNECTED))
        if cluster and (live := [run for run in cluster.runs() if not run.state.ended]):
            display(runs_table(f"{counted(len(live), 'run')} in progress.", live))

    def runs(self, given: Namespace) -> None:
        runs = _connected().runs()
        display(runs_table(f"{counted(len(runs), 'run')}.", runs))

    def logs(self, given: Namespace) -> None:
        run = _run(given.run)
        text = drop_overwritten(run.logs(given.rank)).removesuffix("\n")
        print(text or f"Rank {given.rank} of {run.name} has printed nothing.")

    def pull(self, given: Namespace) -> None:
        for name in ",".join(given.names).replace(",", " ").split():
            if name not in self._namespace:
                raise ClusterError(f"There is no variable `{name}`.")
            if isinstance(value := self._namespace[name], KeptValue):
                self._namespace[name] = _connected()._pull(name, value, self._namespace)
            else:
                print(f"`{name}` is already in the notebook.")

    def pause(self, given: Namespace) -> None:
        _run(given.run).pause()

    def resume(self, given: Namespace) -> None:
        _run(given.run).resume()

    def step(self, given: Namespace) -> None:
        _run(given.run).step()

    def stop(self, given: Namespace) -> None:
        _run(given.run).stop()

    def set(self, given: Namespace) -> None:
        words = [
            word.rstrip(",") for word in re.sub(r"\0?=\0?", "=", "\0".join(given.words)).split("\0")
        ]
        name = None if "=" in words[0] else words.pop(0)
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
        _run(name).set(**values)
