"""Turning what each rank reported into the one failure that the user sees."""

from collections.abc import Mapping

from msgspec.structs import replace

from nbcluster.protocol.orders import Finished, Waiting
from nbcluster.protocol.spec import Failure


def root_cause(finished: Mapping[int, Finished]) -> Failure | None:
    """The first failure that is no mere echo of another, with every rank that shares it."""
    failed = [
        (report.collateral, rank, report.outcome.failure)
        for rank, report in finished.items()
        if report.outcome.failure
    ]
    if not failed:
        return None
    _, _, cause = min(failed, key=lambda entry: entry[0])
    return replace(cause, ranks=sorted(rank for _, rank, failure in failed if failure == cause))


def deadlock(waiting: Mapping[int, Waiting], finished: Mapping[int, Finished]) -> Failure | None:
    """The failure to report, if some rank is in a collective that another will never enter."""
    for rank, stuck in sorted(waiting.items()):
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
                "calls to fit, evaluate, predict and strategy.run, on the same data: move the "
                "call out of any condition on the rank, the time or the machine."
            )
            return Failure("RanksDiverged", message, stuck.traceback, [rank])
    return None
