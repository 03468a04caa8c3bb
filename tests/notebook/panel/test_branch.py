"""A run's epochs as the charts and the run count them, and where a fork's own curves begin."""

import pytest

from nbcluster.notebook.panel.branch import Branch
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Formed, Progress, Scalars

EPOCHS, BATCHES = "train/epoch_loss", "train/batch_loss"


def fed(*events, forked_at=0):
    branch = Branch("run", forked_at)
    for event in events:
        branch.apply(event)
    return branch


def points(key, values):
    return Scalars({key: [(step, value, 0.0) for step, value in values.items()]})


def logged(*steps):
    return points(EPOCHS, dict.fromkeys(steps, 1.0))


@pytest.mark.parametrize(
    ("events", "counts"),
    [
        pytest.param([logged(0, 1, 2), Progress(3, 3, 99)], {1: 1, 2: 2, 3: 3}, id="one fit"),
        pytest.param([logged(5, 6), Progress(2, 7, 99)], {6: 1, 7: 2}, id="initial_epoch"),
        pytest.param(
            [logged(5, 6, 7), Progress(9), Progress(9, 14, 99)], {6: 1, 8: 3}, id="resumed"
        ),
        pytest.param([logged(0, 1, 2, 3), Progress(4, 2, 99)], {2: 2, 3: 3}, id="two fits"),
        pytest.param(
            [Progress(1, 1, 99), logged(0, 1, 10, 11), Progress(4, 12, 99)],
            {1: 1, 2: 2, 11: 3, 12: 4},
            id="a second fit that jumps",
        ),
        pytest.param(
            [Progress(3, 3, 99), logged(3, 4), Progress(5, 2, 99)], {2: 2, 4: 4}, id="own loop"
        ),
        pytest.param(
            [logged(5), Progress(1, 6, 99), Progress(3, 2, 99)],
            {6: 1, 8: 3},
            id="a jump, an own loop",
        ),
    ],
)
def test_a_clicked_epoch_is_the_one_that_the_run_counts(events, counts):
    branch = fed(*events)
    assert {shown: branch.count_at(shown) for shown in counts} == counts
    assert [branch.shown_at(count) for count in counts.values()] == list(counts)


def test_an_epoch_that_was_skipped_is_refused():
    with pytest.raises(ClusterError, match="did not train an epoch 3"):
        fed(logged(5, 6), Progress(2, 7, 99)).count_at(3)


def test_the_rate_of_an_epoch_is_given_only_where_it_is_known():
    rates = [(0, 0.1), (1, 0.1), (4, 0.1), (4, 0.2), (5, 0.2), (9, 0.3)]
    branch = fed(*(Progress(done, done, 99, learning_rate=rate) for done, rate in rates))
    assert [branch.rate_in(epoch) for epoch in (1, 2, 5, 6, 8)] == [0.1, 0.1, 0.2, 0.2, None]


def test_a_forks_curves_begin_at_the_last_point_that_it_shares():
    """Its checkpoint is of epoch 1, so it first repeats its parent's second epoch."""
    parent = fed(
        logged(0, 1, 2), points(BATCHES, {n: n / 2 for n in range(1, 7)}), Progress(3, 3, 99)
    )
    fork = fed(logged(0), points(BATCHES, {1: 0.5, 2: 1.0}), forked_at=2)

    def own():
        parts = fork.own_part(EPOCHS, "epoch", parent), fork.own_part(BATCHES, "batch", parent)
        return [list(part.steps) for part in parts]

    assert own() == [[], []]
    for event in (Formed(1, 1), logged(1), points(BATCHES, {3: 1.5}), Progress(1, 1, 99)):
        fork.apply(event)
    assert own() == [[], []]
    for event in (points(BATCHES, {4: 2.0, 5: 9.0}), Progress(2, 2, 99), logged(2)):
        fork.apply(event)
    assert own() == [[1, 2], [4, 5]]
