"""What the scheduler holds of a run, and for how long."""

import time
from unittest.mock import Mock

import dask.config

from nbcluster.cluster.scheduler.displays import SHOWN_SECONDS, DisplayBudget
from nbcluster.cluster.scheduler.records import Record, expired
from nbcluster.protocol.events import Display, Event, Output
from nbcluster.protocol.message import decode


def test_ended_runs_expire_by_number_size_and_age():
    def record(size, age=0, is_claimed=True):
        return Record(Mock(), size=size, ended_at=time.monotonic() - age, is_claimed=is_claimed)

    records = {
        "unclaimed": record(400, age=50, is_claimed=False),
        "old": record(400, age=40),
        "new": record(400),
        "live": Record(Mock(), size=10**9),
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
        record = Record(Mock(), displays=DisplayBudget(clock))
    plots = [Display({"image/png": letter * 10_000}, {}, "plot", letter > "a") for letter in "abcd"]
    text = Output(0, "stdout", "stays")
    for event in (text, *plots[:3]):
        record.add(event)
    assert [decode(event, Event) for event in record.events] == [text, *plots[:3]]

    clock.return_value = SHOWN_SECONDS + 1
    record.add(plots[3])
    kept, first, second, *latest = (decode(event, Event) for event in record.events)
    assert (kept, latest) == (text, plots[2:])
    assert [(d.display_id, d.update) for d in (first, second)] == [("plot", False), ("plot", True)]
    assert "nbcluster.output.keep-rich" in first.data["text/plain"]
    assert record.size == sum(map(len, record.events)) < 25_000
