"""What the scheduler holds of a run, and for how long."""

import math
import time
from itertools import pairwise
from unittest.mock import Mock

import dask.config
import pytest

from nbcluster.cluster.scheduler import event_log
from nbcluster.cluster.scheduler.displays import SHOWN_SECONDS, DisplayBudget
from nbcluster.cluster.scheduler.event_log import EventLog
from nbcluster.cluster.scheduler.records import Record, expired
from nbcluster.protocol.events import (
    ClearOutput,
    Display,
    Event,
    Output,
    Progress,
    RankStatus,
    Scalars,
)
from nbcluster.protocol.history import Counts
from nbcluster.protocol.media import Media
from nbcluster.protocol.message import decode
from nbcluster.store import journal


def events_in(log):
    return [decode(event, Event) for event in log.read(0, 10**9)[1]]


def test_ended_runs_expire_by_number_size_and_age():
    def record(size, age=0, is_claimed=True):
        ended_at = time.monotonic() - age
        return Record(Mock(), Mock(size=size), ended_at=ended_at, is_claimed=is_claimed)

    records = {
        "unclaimed": record(400, age=50, is_claimed=False),
        "old": record(400, age=40),
        "new": record(400),
        "live": Record(Mock(), Mock(size=10**9)),
    }
    assert expired(records) == []
    for setting, value, dropped in [
        ("runs-kept", 2, ["old"]),
        ("runs-kept-size", "1 kB", ["old"]),
        ("runs-kept-size", "1 B", ["old", "new"]),
        ("runs-kept-for", "45s", ["unclaimed"]),
    ]:
        with dask.config.set({f"nbcluster.{setting}": value}):
            assert expired(records) == dropped


def test_a_record_drops_its_oldest_displays_once_they_have_been_shown():
    clock = Mock(return_value=0)
    with dask.config.set({"nbcluster.output.keep-rich": "25 kB"}):
        record = Record(Mock(), EventLog(DisplayBudget(clock)))
    plots = [Display({"image/png": letter * 10_000}, {}, "plot", letter > "a") for letter in "abcd"]
    text = Output(0, "stdout", "stays")
    for event in (text, *plots[:3]):
        record.add(event)
    assert events_in(record.log) == [text, *plots[:3]]

    clock.return_value = SHOWN_SECONDS + 1
    record.add(plots[3])
    kept, first, second, *latest = events_in(record.log)
    assert (kept, latest) == (text, plots[2:])
    assert [(d.display_id, d.update) for d in (first, second)] == [("plot", False), ("plot", True)]
    assert "nbcluster.output.keep-rich" in first.data["text/plain"]
    assert record.log.size == sum(map(len, record.log.read(0, 9)[1])) < 25_000


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(event_log, "RECENT_EVENTS", 100)
    monkeypatch.setattr(event_log, "MOST_POINTS", 200)


def loss(step):
    return {777: 50.0, 2500: -50.0, 4000: math.inf}.get(step, math.sin(step / 1000))


def train(log, steps):
    for step in steps:
        points = {"batch": [(step, loss(step), 0.0)]}
        if step % 1000 == 0:
            points["epoch"] = [(step // 1000, 1.0, 0.0)]
        for event in (Scalars(points), Progress(step=step), RankStatus(step % 2, "", [], step)):
            log.add(event)


def curve(events, key):
    return [p[:2] for e in events if isinstance(e, Scalars) for p in e.points.get(key, [])]


def test_a_long_runs_log_stops_growing_and_its_curves_keep_their_shape(small):
    log, sizes = EventLog(), []
    log.add(text := Output(0, "stdout", "stays"))
    for start in range(0, 20_000, 10):
        train(log, range(start, start + 10))
        sizes.append(log.size)
    assert max(sizes[1000:]) < 1.1 * max(sizes[:1000]) < 48_000

    held = events_in(log)
    assert text in held
    assert curve(held, "epoch") == [(epoch, 1) for epoch in range(20)]
    steps = [step for step, _ in curve(held, "batch")]
    assert curve(held, "batch") == [(step, loss(step)) for step in sorted(set(steps))]
    assert {0, 777, 2500, 4000, round(3500 * math.pi), *range(19_970, 20_000)} <= set(steps)
    assert max(b - a for a, b in pairwise(steps)) <= 20_000 / 24
    assert held[-2:] == [Progress(step=19_999), RankStatus(1, "", [], 19_999)]


def test_a_thinned_curve_can_still_be_cut_back_to_a_checkpoint(small):
    log = EventLog()
    for step in range(2000):
        log.add(Scalars({"loss": [(step, loss(step), 0.0)]}, {}, {"loss": step}))
    shared = journal.shared_history(events_in(log), Counts(points={"loss": 500}))
    assert log.thinned_until > 500
    assert 400 < max(step for line in shared for step, _, _ in line.points["loss"]) < 500


@pytest.mark.parametrize(("most", "gets_all"), [(100, True), (7, False)])
def test_a_reader_that_keeps_up_gets_every_point_and_none_gets_one_twice(small, most, gets_all):
    log, cursor, seen, was_told = EventLog(), 0, [], False
    for start in range(0, 3000, 10):
        train(log, range(start, start + 10))
        was_told |= cursor < log.thinned_until
        cursor, added = log.read(cursor, most)
        seen += added
    seen += log.read(cursor, 10**9)[1]
    steps = [step for step, _ in curve([decode(event, Event) for event in seen], "batch")]
    assert steps == sorted(set(steps))
    assert (len(steps) == 3000, not was_told) == (gets_all, gets_all)


def test_a_plot_that_is_redrawn_for_days_leaves_few_events(small):
    with dask.config.set({"nbcluster.output.keep-rich": "1 kB"}):
        log = EventLog(DisplayBudget(iter(range(0, 10**9, 60)).__next__))
    log.add(Display({"text/plain": "first"}, {}, "plot"))
    for number in range(2000):
        log.add(Display({"text/plain": str(number)}, {}, "plot", update=True))
        log.add(ClearOutput(wait=True))
        log.add(Display({"text/plain": str(number)}, {}, f"unique {number}"))
    held = events_in(log)
    assert len(held) <= 200
    assert (held[0].display_id, held[0].update) == ("plot", False)


def test_a_log_keeps_a_spread_of_images_and_a_reader_gets_none_twice():
    log, cursor, followed = EventLog(), 0, []
    for number in range(1, 1001):
        log.add(Media("image", "", "x", number, number, 0.0, bytes(1000)))
        if number % 300 == 0:
            cursor, added = log.read(cursor, 500)
            followed += [decode(data, Media).number for data in added]
    kept = log.read(0, 500)[1]
    assert [decode(data, Media).number for data in kept] == [*range(1, 1000, 8), 1000]
    assert log.size == sum(map(len, kept))
    assert followed == sorted(set(followed))
    assert followed[-1] == 900
