import pytest

from nbcluster.notebook.panel.step_time import advice, step_time
from nbcluster.protocol.events import Progress, RankStatus, TimeSplit


def ranks(*busy):
    return {at: RankStatus(at, "host", [], 0, None, share) for at, share in enumerate(busy)}


@pytest.mark.parametrize(
    ("split", "busy", "more", "wanted"),
    [
        ((1, 1, 1), (0.6, 0.6), {}, ""),
        ((8, 1, 1), (0.9, 0.9), {}, "Computing takes the time. Try more workers."),
        ((8, 1, 1), (0.9, 0.9), {"input_obstacle": "`filter`"}, "Computing takes"),
        ((2, 7, 1), (0.9, 0.9), {}, "The input takes the time."),
        (
            (2, 7, 1),
            (0.9, 0.9),
            {"input_obstacle": "`filter`"},
            "not split between the workers: `f",
        ),
        ((4, 0, 6), (0.4, 0.4), {}, "Try a larger batch."),
        ((4, 0, 6), (0.4, 0.9), {"can_balance": True}, "wait for rank 1. Try --balance."),
        ((9, 0, 1), (0.9, 0.4), {"can_balance": True}, "wait for rank 0. Try --balance."),
        ((4, 0, 6), (0.4, 0.9), {}, "Try leaving out its worker."),
        ((8, 1, 1), (0.9, 0), {}, "Computing takes"),
    ],
)
def test_the_one_thing_to_try(split, busy, more, wanted):
    found = advice(Progress(split=TimeSplit(*split), **more), ranks(*busy))
    assert wanted in found if wanted else found == ""


def test_the_wait_for_a_slow_rank_is_not_the_networks():
    progress = Progress(split=TimeSplit(3, 1, 6))
    assert step_time(progress, ranks(0.4, 0.9)) == pytest.approx((3, 1, 1, 5))
    assert step_time(progress, {}) == (3, 1, 6, 0)
    assert step_time(Progress(), ranks(0.4)) is None
