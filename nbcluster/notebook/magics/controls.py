"""The subcommands that give a run a control."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connecting import current_session
from nbcluster.client.flags import flag, suggestion
from nbcluster.client.run import all_runs
from nbcluster.client.run.handle import run_handle
from nbcluster.client.tables import counted
from nbcluster.notebook.follow import sweeping
from nbcluster.notebook.follow.answers import report_answer
from nbcluster.notebook.magics.clusters import connected
from nbcluster.notebook.magics.runs import RUN
from nbcluster.protocol.events import State

SETTABLE: dict[str, Callable[[str], Any]] = {"epochs": int, "learning_rate": float}


def pause(shell: InteractiveShell, run: str | None = RUN) -> None:
    """Hold a run after its current step."""
    if (found := connected().find_run(run)).state is State.PAUSED:
        print(f"{found.name} is already paused.")
    else:
        report_answer(found, run_handle(found).pause, state=State.PAUSED)


def resume(shell: InteractiveShell, run: str | None = RUN) -> None:
    """Let a paused run go on."""
    if (found := connected().find_run(run)).state is State.PAUSED:
        report_answer(found, run_handle(found).resume, state=State.RUNNING)
    else:
        run_handle(found).resume()
        print(f"{found.name} will go on without pausing.")


def step(shell: InteractiveShell, run: str | None = RUN) -> None:
    """Train to the end of an epoch, then pause."""
    run_handle(found := connected().find_run(run)).step()
    print(f"{found.name} will pause at the end of an epoch.")


def stop(
    shell: InteractiveShell,
    run: Sequence[str] = flag(
        "a run or sweep; another user's is USER/NAME; default: your latest",
        "RUN",
        positional=True,
        many=True,
    ),
    all: bool = flag("every user's runs, and those in line", default=False),  # noqa: A002
) -> None:
    """End a run's training; its results come back."""
    session, name = connected(), " ".join(run) or None
    if all and name:
        raise UsageError("Give either a run or --all.")
    if all:
        connection = session.connection
        stopped = all_runs.stop_with_sweeps(connection, connection.summaries(), session.user)
        print(f"Stopping {counted(stopped, 'run')}." if stopped else "No run is in progress.")
    elif sweeping.stop(session, name):
        return
    elif name and not any(own.name == name for own in session.runs):
        print(all_runs.stop_named(session.connection, name, session.user))
    elif (found := session.find_run(name)).state.ended:
        print(f"{found.name} has already ended.")
    else:
        report_answer(found, found.stop)


def set_(
    shell: InteractiveShell,
    words: Sequence[str] = flag(
        "one or both", "[RUN] epochs=N learning_rate=X", positional=True, many=True, required=True
    ),
) -> None:
    """Change a run's total epochs or learning rate."""
    name, values = run_and_values(words, SETTABLE)
    found = connected().find_run(name)
    report_answer(found, lambda: run_handle(found).set(**values), marks=len(values))


def run_and_values(
    words: Sequence[str], kinds: Mapping[str, Callable[[str], Any]]
) -> tuple[str | None, dict[str, Any]]:
    """From "[RUN] KEY=VALUE ...", with any spaces around "=" and commas between."""
    words = [word.rstrip(",") for word in re.sub(r"\0?=\0?", "=", "\0".join(words)).split("\0")]
    runs = session.runs if (session := current_session()) else []
    is_run = "=" not in words[0] or any(run.name == words[0] for run in runs)
    name = words.pop(0) if is_run else None
    values: dict[str, Any] = {}
    for key, _, text in (word.partition("=") for word in words):
        if (setting := key.replace("-", "_")) not in kinds:
            raise UsageError(f"{key!r} cannot be set. {suggestion(key, kinds)}")
        try:
            values[setting] = kinds[setting](text)
        except ValueError:
            example = f"{setting}={20 if kinds[setting] is int else '1e-3'}"
            raise UsageError(f"{text!r} is not a value for {key}. Write, say, {example}") from None
    return name, values
