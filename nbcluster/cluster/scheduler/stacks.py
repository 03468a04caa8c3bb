"""All ranks' stacks as one text, in which ranks that agree appear once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.protocol.debugging import Located

# A worker answers sooner than this, whatever its trainer does.
LOCATE_SECONDS = 5


def describe(attempt: Attempt) -> str:
    groups: defaultdict[tuple[str, str], dict[int, Located]] = defaultdict(dict)
    for rank in range(len(attempt.placements)):
        place = _place(attempt, rank)
        groups[place.status, place.stack][rank] = place
    blocks = []
    for (status, stack), places in groups.items():
        # Ranks at work on one line are seldom at one line of a library.
        innermost = {place.innermost for place in places.values()}
        shared = innermost.pop() if len(innermost) == 1 else ""
        blocks.append(f"{name_ranks(list(places))}: {status}\n{stack}{shared}".rstrip())
    return "\n".join(blocks)


def name_ranks(ranks: Sequence[int]) -> str:
    """As in "Ranks 0-2, 5"."""
    spans = ([r for _, r in span] for _, span in groupby(enumerate(ranks), lambda p: p[1] - p[0]))
    names = (f"{span[0]}-{span[-1]}" if span[2:] else ", ".join(map(str, span)) for span in spans)
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(names)}"


def _place(attempt: Attempt, rank: int) -> Located:
    if rank in attempt.located:
        return attempt.located[rank]
    if report := attempt.finished.get(rank):
        return Located(report.run, "failed" if report.outcome.failure else "finished")
    silent = f"unknown: its worker, {attempt.placements[rank].worker}, does not answer"
    return Located(attempt.spec.id, silent)
