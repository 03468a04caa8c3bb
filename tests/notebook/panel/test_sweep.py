"""The sweep panel's kernel side, with trials whose events are made up."""

import json
import math
from unittest.mock import Mock

import pytest

from nbcluster.client.options import RunOptions
from nbcluster.client.run.record import RunRecord
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.trial import TrialState
from nbcluster.notebook.panel.sweep import SweepPanel
from nbcluster.protocol.events import Ended, Queued, Scalars, State
from nbcluster.protocol.spec import Blob, Failure, Outcome, Parcel

FINISHED = Ended(State.FINISHED, Outcome(Parcel(Blob("", 0), [])))


@pytest.fixture
def standings():
    standings = Standings("tune", Definition("state", RunOptions(sweep={"state": range(20)})))
    standings.trials += [
        TrialState(n, {"state": n}, Mock(), RunRecord(f"tune.{n}")) for n in range(1, 21)
    ]
    return standings


def play(standings, number, loss, *events):
    points = {key: [(0, loss, 0.0)] for key in ("train/epoch_loss", "validation/epoch_loss")}
    trial = standings.trials[number - 1]
    trial.tracker = Mock(**{"events_from.return_value": [Scalars(points), *events]})
    standings.catch_up(trial)


@pytest.fixture
def panel(standings):
    for number in range(1, 13):
        play(standings, number, 20.0 - number, FINISHED)
    play(standings, 13, math.nan, FINISHED)
    play(standings, 14, 0.0, Ended(State.FAILED, Outcome(failure=Failure("KeyError", "'a'"))))
    play(standings, 15, 99.0, Queued(2, 3))
    panel = SweepPanel(standings)
    panel.update()
    yield panel
    panel.channel.close()


def request(panel, **content):
    panel.channel.receive(content)


def lines(panel):
    return {line["name"]: line["color"] for line in panel.curves["charts"][0]["lines"]}


def test_the_rows_say_how_each_trial_stands(panel):
    status = json.loads(json.dumps(panel.status, allow_nan=False))
    assert (status["best"], status["tally"]) == (12, "14 of 20 trials ended, 1 failed")
    assert [(row["state"], row["value"], row["note"]) for row in status["trials"][11:16]] == [
        ("finished", "8", ""),
        ("finished", "nan", ""),
        ("failed", "0", "KeyError: 'a'"),
        ("queued", "99", "place 2 in line"),
        ("waiting", "", ""),
    ]


def test_the_deciding_chart_comes_first_with_the_live_and_the_best_trials(panel):
    assert panel.curves["charts"][0]["title"] == "epoch_loss (validation)"
    assert set(lines(panel)) == {f"#{number}" for number in (6, 7, 8, 9, 10, 11, 12, 15)}
    assert len(set(lines(panel).values())) == 8


def test_ticking_changes_the_lines_and_no_other_lines_colour(panel):
    before = lines(panel)
    request(panel, type="draw", trial=12, on=False)
    request(panel, type="draw", trial=1, on=True)
    before["#1"] = before.pop("#12")
    assert lines(panel) == before


def test_stop_skips_a_trial_that_waits_and_stop_all_the_rest(panel):
    request(panel, type="stop", trial=16)
    assert [row["state"] for row in panel.status["trials"][15:17]] == ["skipped", "waiting"]
    request(panel, type="control", action="stop")
    assert not any(row["can_stop"] for row in panel.status["trials"])


def test_a_swept_name_keeps_its_column_in_the_table(panel, standings):
    assert standings.table()[0] == {
        "trial": 12,
        "state": 12,
        "final val_loss": 8,
        "epochs run": 0,
        "(state)": "finished",
    }
