"""Which runs a run comes from, and which come from it."""

from collections.abc import Iterator, Sequence

from nbcluster.client.run.tracker import RunTracker


def ancestors(run: RunTracker, runs: Sequence[RunTracker]) -> list[RunTracker]:
    """Those among `runs`, the first parent first."""
    parent = next((each for each in runs if run in each.forks), None)
    return [*ancestors(parent, runs), parent] if parent else []


def descendants(run: RunTracker) -> Iterator[RunTracker]:
    """Each fork, followed by its own."""
    for fork in list(run.forks):
        yield fork
        yield from descendants(fork)
