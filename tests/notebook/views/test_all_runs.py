"""The table of everyone's runs, and how one of them is named."""

import math
import re

import pytest
from msgspec.structs import replace

from nbcluster import ClusterError
from nbcluster.client.run.all_runs import find_live, labels, stop_with_sweeps, trials_of
from nbcluster.client.run.attaching import find_run
from nbcluster.notebook.views.all_runs import MOST_ENDED, MOST_WAITING, AllRuns
from nbcluster.notebook.views.sparklines import MOST_POINTS, Sparkline
from nbcluster.protocol.controls import Stop
from nbcluster.protocol.events import Progress, Scalars, State
from nbcluster.protocol.summary import RunSummary


def summary(key, user, name="run-1", state="running", place=None, **more):
    ran = None if place else 75
    progress = Progress() if place else Progress(epoch=2, epochs=5)
    return RunSummary(key, name, user, user, State(state), 1, place, progress, 3.9, ran, **more)


def scalars(key, values, start=0):
    return Scalars({key: [(step, value, step) for step, value in enumerate(values, start)]})


class Scheduler:
    kernel = "teacher"

    def __init__(self, *runs):
        self.runs, self.scalars, self.sent, self.controls = runs, {}, 0, []

    def workers(self):
        return []

    def summaries(self):
        return self.runs

    def curves(self, cursors):
        found = {run: self.scalars.get(run, [])[at : at + 2] for run, at in cursors.items()}
        self.sent += sum(map(len, found.values()))
        return {run: (cursors[run] + len(added), added) for run, added in found.items()}

    def control(self, run, control):
        self.controls.append((run, control))


def test_runs_in_progress_come_first_then_the_line_then_the_latest_to_end():
    scheduler = Scheduler(
        summary("a", "ana", state="finished"),
        summary("b", "bo", state="queued", place=2),
        summary("c", "cy", state="queued", place=1),
        summary("d", "dan"),
    )
    scheduler.scalars["d"] = [scalars("train/epoch_loss", [8 - n], n) for n in range(8)]
    scheduler.scalars["d"].append(scalars("validation/epoch_loss", [math.nan]))
    view = AllRuns(scheduler)
    assert repr(view.table()) == repr(view.table())
    assert scheduler.sent == 9
    assert repr(view.table()).splitlines() == [
        "0 of 0 workers busy. 1 run in progress, 2 in line, 1 ended.",
        "run        state       workers  epoch  waited  ran   loss  val_loss  curve",
        "dan/run-1  running     1        2/5    0:03    1:15  1     nan       █▇▆▅▄▃▂▁",
        "cy/run-1   queued (1)  1               0:03",
        "bo/run-1   queued (2)  1               0:03",
        "ana/run-1  finished    1        2/5    0:03    1:15",
    ]


def test_the_table_stays_small_however_many_runs_and_points():
    ended = [summary(f"e{n}", f"user{n}", state="finished") for n in range(200)]
    waiting = [summary(f"w{n}", "ana", f"trial-{n}", "queued", n + 1) for n in range(500)]
    scheduler = Scheduler(*ended, *waiting)
    long = scalars("train/batch_loss", [1 / n for n in range(1, 5000)])
    scheduler.scalars = {run.id: [long] for run in ended}
    table = AllRuns(scheduler).table()
    assert (len(table.rows), scheduler.sent) == (MOST_ENDED + MOST_WAITING, MOST_ENDED)
    assert "630 not shown" in table.caption
    assert len(table._repr_html_()) < 60_000


def test_names_stay_text():
    scheduler = Scheduler(summary("a", "<img src=x>", "\x1b[2J\x9b"))
    scheduler.scalars["a"] = [scalars("<b>reward", [1, 2])]
    table = AllRuns(scheduler).table()
    assert not re.search("<img|<b>", table._repr_html_())
    assert "<img src=x>/?[2J?" in repr(table)
    assert "2 (<b>reward)" in repr(table)


@pytest.mark.parametrize(
    "values", [[1], [2, 2, 2], [math.inf, 1, math.nan], [1.7e308, -1.7e308], range(10_000)]
)
def test_any_curve_is_drawn_inside_its_box(values):
    line = Sparkline()
    line.add(scalars("gan/g_loss", values))
    places = re.search(r'd="M(.*?)h0"', line.__html__())[1].split()
    assert 1 <= len(places) <= MOST_POINTS + 1
    for x, y in (map(float, place.split(",")) for place in places):
        assert (0 < x < 180, 0 < y < 34) == (True, True)
    assert 1 <= len(str(line)) <= 12
    assert line.latest() == (f"{values[-1]:.4g}", "")


RUNS = [
    summary("0001", "ana", state="finished"),
    summary("0002", "bo"),
    summary("0003", "lab"),
    summary("0004", "lab"),
    summary("0005", "Zo\u00eb K", "big net"),
    summary("0006", "bo", "gan", state="stopped"),
    summary("0007", "bo", "gan"),
]


@pytest.mark.parametrize(
    ("wanted", "user", "found"),
    [
        ("bo/run-1", "teacher", "0002"),
        ("lab/run-1@0004", "teacher", "0004"),
        ("Zoe\u0308 K/big net", "teacher", "0005"),
        ("gan", "bo", "0007"),
        ("run-1", "bo", "0002"),
        # Her own has ended, which is no reason to stop a neighbour's.
        ("run-1", "ana", "0001"),
    ],
)
def test_a_run_is_found_by_any_name_that_tells_it_apart(wanted, user, found):
    assert find_live(RUNS, wanted, user).id == found
    assert find_live(RUNS, labels(RUNS)[found], "teacher").id == found


@pytest.mark.parametrize(
    ("wanted", "advice"),
    [
        ("run-1", "Others have: bo/run-1, lab/run-1@0003, lab/run-1@0004."),
        ("gan", "gan needs its user's name. Others have: bo/gan."),
        ("lab/run-1", "2 runs are named"),
        ("bo/run1", "Did you mean bo/run-1"),
    ],
)
def test_a_name_that_does_not_tell_gets_the_choices(wanted, advice):
    with pytest.raises(ClusterError, match=advice):
        find_live(RUNS, wanted, "teacher")


def test_a_bare_name_does_not_stop_a_neighbour_under_the_same_login():
    runs = [summary("0001", "lab", kernel_is_connected=True)]
    with pytest.raises(ClusterError, match="Others have: lab/run-1"):
        find_live(runs, "run-1", "lab")


def lab_run(key, name, notebook, is_connected=False):
    run = summary(key, "lab", name, notebook=notebook, kernel_is_connected=is_connected)
    return replace(run, kernel=key)


ONE_LOGIN = [
    lab_run("0001", "lesson", "cy's"),
    lab_run("0002", "lesson", "cy's"),
    lab_run("0003", "gan", "dan's"),
    lab_run("0004", "lesson", "bo's", is_connected=True),
]


@pytest.mark.parametrize(
    ("name", "notebook", "found"),
    [
        (None, "cy's", "0002"),
        ("lesson", "cy's", "0002"),
        ("gan", "a new one", "0003"),
        ("lesson@0001", "a new one", "0001"),
        ("lab/lesson@0004", "cy's", "0004"),
    ],
)
def test_attaching_finds_the_notebook_s_own_run_under_a_shared_login(name, notebook, found):
    assert find_run(ONE_LOGIN, name, "lab", notebook, "new kernel") == found


@pytest.mark.parametrize(
    ("name", "notebook"), [(None, "a new one"), ("lesson", "a new one"), (None, "bo's")]
)
def test_attaching_does_not_guess_between_notebooks(name, notebook):
    with pytest.raises(ClusterError, match=r"lesson@0004 \(running, its kernel is connected\)"):
        find_run(ONE_LOGIN, name, "lab", notebook, "new kernel")


def test_stopping_all_empties_the_line_before_it_frees_a_worker():
    scheduler = Scheduler(
        summary("a", "ana", state="finished"),
        summary("b", "bo"),
        summary("c", "cy", state="queued", place=1),
        summary("d", "dan", state="queued", place=2),
    )
    assert stop_with_sweeps(scheduler, scheduler.runs, "ms k") == 3
    assert scheduler.controls == [(run, Stop(with_sweep=True, by="ms k")) for run in "dcb"]


def test_a_sweep_is_found_by_its_name_and_stopped_even_between_trials():
    scheduler = Scheduler(
        summary("a", "ana", "sweep-1.1", "finished", sweep="earlier"),
        summary("b", "ana", "sweep-1.1", "finished", sweep="anas"),
        summary("c", "bo", "sweep-1.1", sweep="bos"),
    )
    assert trials_of(scheduler.runs, "sweep-1", "teacher") == []
    trials = trials_of(scheduler.runs, "ana/sweep-1", "teacher")
    assert stop_with_sweeps(scheduler, trials, "ms k") == 0
    assert scheduler.controls == [("b", Stop(with_sweep=True, by="ms k"))]


def test_a_long_run_is_still_shown_when_it_has_just_ended():
    ages = [0, *range(1000, 1000 - MOST_ENDED, -1)]
    runs = [summary(f"{n}", f"user{n}", state="finished", seconds_since_end=n) for n in ages]
    assert AllRuns(Scheduler(*runs)).table().rows[0][0] == "user0/run-1"


def test_a_sweep_has_a_row_above_its_trials_and_live_rows_can_be_stopped():
    scheduler = Scheduler(
        summary("a", "ana", "tune.1", "finished", sweep="s"),
        summary("b", "ana", "tune.2", sweep="s"),
        summary("c", '"bo'),
        summary("d", "ana", "tune.3", "queued", 1, sweep="s"),
    )
    table = AllRuns(scheduler).table()
    assert [row[:2] for row in table.rows] == [
        ("ana/tune", "sweep: 1 running, 1 queued, 1 ended"),
        ("ana/tune.2", "running"),
        ("ana/tune.3", "queued (1)"),
        ("ana/tune.1", "finished"),
        ('"bo/run-1', "running"),
    ]
    buttons = re.findall(r'data-label="([^"]*)"( data-sweep)?', table._repr_html_())
    assert buttons == [
        ("ana/tune", " data-sweep"),
        ("ana/tune.2", ""),
        ("ana/tune.3", ""),
        ("&quot;bo/run-1", ""),
    ]
