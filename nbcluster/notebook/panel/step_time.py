"""Where a step's time goes, and the one thing to try."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nbcluster.protocol.events import Progress, RankStatus

# Less training than this says little about any of them.
ADVICE_SECONDS = 5


class StepTime(NamedTuple):
    compute: float
    input: float
    network: float
    slow_rank: float


def step_time(progress: Progress, ranks: Mapping[int, RankStatus]) -> StepTime | None:
    """Rank 0's wait is the network's, less the time by which the slowest rank works longer."""
    if not (split := progress.split):
        return None
    loads = {rank: status.busy_share for rank, status in ranks.items() if _is_known(status)}
    total = split.compute + split.input + split.network
    behind = total * (max(loads.values()) - loads[0]) if 0 in loads else 0.0
    behind = min(behind, split.network)
    return StepTime(split.compute, split.input, split.network - behind, behind)


def advice(progress: Progress, ranks: Mapping[int, RankStatus]) -> str:
    times = step_time(progress, ranks)
    if not times or sum(times) < ADVICE_SECONDS:
        return ""
    # Rank 0's own wait would not show that it is the slow one.
    busiest = max(ranks.values(), key=lambda status: status.busy_share, default=None)
    idlest = min((each.busy_share for each in ranks.values() if _is_known(each)), default=0.0)
    if times.input > sum(times) / 3 and progress.input_obstacle:
        return f"The input is not split between the workers: {progress.input_obstacle}."
    if busiest and idlest and busiest.busy_share - idlest > 0.25:
        remedy = "--balance" if progress.can_balance else "leaving out its worker"
        return f"The others wait for rank {busiest.rank}. Try {remedy}."
    if times.network > sum(times) / 3:
        return "The network takes the time. Try a larger batch."
    if times.input > sum(times) / 3:
        return "The input takes the time. Try more workers."
    if progress.split and not progress.split.knows_network:
        return ""
    return "Computing takes the time. Try more workers."


def _is_known(status: RankStatus) -> bool:
    return math.isfinite(status.busy_share) and status.busy_share > 0
