"""Turning what each rank reported into the one failure that the user sees."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from nbcluster.protocol.orders import Finished, Waiting
from nbcluster.protocol.spec import Failure


def _first_cause(finished: Mapping[int, Finished]) -> Finished | None:
    failed = [report for report in finished.values() if report.outcome.failure]
    return min(failed, key=lambda report: report.blame == "echo", default=None)


def root_cause(finished: Mapping[int, Finished]) -> Failure | None:
    """The first failure that is no mere echo of another, with every rank that shares it."""
    first = _first_cause(finished)
    if first is None or (cause := first.outcome.failure) is None:
        return None
    ranks = [rank for rank, report in finished.items() if report.outcome.failure == cause]
    return replace(cause, ranks=sorted(ranks))


def blame(finished: Mapping[int, Finished]) -> str | None:
    first = _first_cause(finished)
    return first.blame if first else None


def cut_off(finished: Mapping[int, Finished]) -> int | None:
    """The rank with the most broken links; of equals, the last."""
    links = {(rank, other) for rank, report in finished.items() for other in report.unreachable}
    ends = Counter(end for link in links for end in link)
    return max(ends, key=lambda rank: (ends[rank], rank), default=None)


def deadlock(waiting: Mapping[int, Waiting], finished: Mapping[int, Finished]) -> Failure | None:
    """The failure to report, if some rank is in a collective that another will never enter."""
    # One rank stands for all that are in the same place, or this would take the square of them.
    places = {(each.count, each.key): rank for rank, each in sorted(waiting.items(), reverse=True)}
    waiting = {rank: waiting[rank] for rank in sorted(places.values())}
    # A rank that waits to hand in its results has no line of the user's to show.
    for rank, stuck in sorted(waiting.items(), key=lambda each: not each[1].traceback):
        reasons = [
            f"rank {other} finished the cell without it"
            for other, report in finished.items()
            if report.tally is not None and report.tally < stuck.count
        ] + [
            f"rank {other} is in a different one"
            for other, peer in waiting.items()
            if peer.count == stuck.count and peer.key != stuck.key
        ]
        if reasons:
            message = (
                f"this line needs all ranks, but {reasons[0]}. Every rank must make the same "
                "calls to fit, evaluate, predict and strategy.run on the same data, or in PyTorch "
                "the same collectives and backward passes, or in JAX the same uses of split "
                "arrays: move the call out of any condition on the rank, the time or the machine."
            )
            return Failure("RanksDiverged", message, stuck.traceback, [rank])
    return None


def straggler(waiting: Mapping[int, Waiting], finished: Mapping[int, Finished]) -> int | None:
    """An idle rank that others wait for. It may only be asleep, so it is named and not ended."""
    idle = {rank: report.count for rank, report in sorted(waiting.items()) if report.is_idle}
    furthest = max(idle.values(), default=0)
    return next((rank for rank in idle if finished or idle[rank] < furthest), None)
