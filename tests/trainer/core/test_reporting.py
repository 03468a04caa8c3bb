"""A run's advice on its speed."""

from unittest.mock import Mock

import pytest

from nbcluster.trainer.core import reporting
from nbcluster.trainer.core.reporting import Reporter


@pytest.mark.parametrize(
    ("waiting", "steps", "sync_every", "advice"),
    [
        (15, None, 1, "a larger batch, `--sync-every 8`, `--compress fp16`"),
        (15, 20, 8, "`--sync-every 20`"),
        (15, 8, 8, "a larger batch, `--compress fp16`"),
        (5, None, 1, None),
    ],
)
def test_a_run_says_when_the_network_dominates(waiting, steps, sync_every, advice):
    reporter = Reporter(outbox := Mock(), [])
    reporter.begin_epoch(0, 1, steps, None)
    reporter.time_step(samples=8, own=4, fetch=0, call=20, wait=waiting)
    reporter.advise(ranks=2, sync_every=sync_every)
    assert advice in outbox.notice.call_args.args[0] if advice else not outbox.notice.called


@pytest.mark.parametrize(
    ("fetch", "obstacle", "is_told"),
    [(30, "`filter`", True), (5, "`filter`", False), (30, None, False)],
)
def test_the_step_that_is_not_split_is_named_if_the_input_dominates(fetch, obstacle, is_told):
    reporter = Reporter(outbox := Mock(), [])
    reporter.set_input_obstacle(obstacle)
    reporter.time_step(samples=8, own=4, fetch=fetch, call=20, wait=0)
    reporter.advise(ranks=2, sync_every=1)
    assert obstacle in outbox.notice.call_args.args[0] if is_told else not outbox.notice.called


@pytest.mark.parametrize("can_balance", [False, True])
def test_balance_is_suggested_only_where_it_applies(can_balance):
    reporter = Reporter(outbox := Mock(), [])
    reporter.set_can_balance(can_balance=can_balance)
    reporter.time_step(samples=8, own=4, fetch=0, call=20, wait=15)
    reporter.advise(ranks=2, sync_every=1)
    assert ("`--balance`" in outbox.notice.call_args.args[0]) == can_balance


def test_a_pause_does_not_lengthen_the_time_left(monkeypatch):
    monkeypatch.setattr(reporting, "time", clock := Mock())
    reporter = Reporter(outbox := Mock(), [])
    clock.perf_counter.return_value = 0
    reporter.begin_epoch(0, 1, 10, None)
    reporter.end_batch(0, {})
    reporter.note_pause(paused=True)
    clock.perf_counter.return_value = 1000
    reporter.note_pause(paused=False)
    clock.perf_counter.return_value = 1001
    reporter.end_batch(1, {})
    reporter.publish()
    assert outbox.add.call_args.args[0].seconds_left == pytest.approx(8)
