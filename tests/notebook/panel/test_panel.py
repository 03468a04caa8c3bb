import base64
import io
import json
import math
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest
from PIL import Image

from nbcluster import Run
from nbcluster.notebook.panel import live, widget
from nbcluster.notebook.panel import panel as panel_module
from nbcluster.notebook.panel.panel import Panel
from nbcluster.notebook.panel.terminal import MAX_CHARACTERS, screen_text
from nbcluster.notebook.views import text
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import (
    Ended,
    Formed,
    Notice,
    Progress,
    Queued,
    RankStatus,
    Refused,
    Scalars,
    State,
    StateChanged,
)
from nbcluster.protocol.spec import Outcome


@pytest.fixture
def run():
    return Mock(spec=Run)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (panel_module, live):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def panel(run, clock):
    panel = Panel("<digits>", run)
    yield panel
    panel.widget.close()


def request(panel, **content):
    panel.widget._handle_custom_msg(content, [])


def scalars(values, key="train/batch_loss", start=0):
    return Scalars({key: [(start + step, value, 0.0) for step, value in enumerate(values)]})


def final_output(panel, monkeypatch):
    handle = Mock()
    monkeypatch.setattr(live, "DisplayHandle", lambda: handle)
    panel.show()
    panel.update([Ended(State.FINISHED, Outcome())])
    panel.close()
    return handle.update.call_args.args[0]


@pytest.mark.parametrize("action", ["pause", "resume", "step", "stop"])
def test_a_button_reaches_the_run(panel, run, action):
    request(panel, type="control", action=action)
    assert run.method_calls == [getattr(call, action)()]


def test_only_edited_fields_are_set(panel, run):
    request(panel, type="set", epochs="", learning_rate="3e-4")
    run.set.assert_called_once_with(epochs=None, learning_rate=3e-4)


def test_a_field_that_is_no_number_says_why(panel, run):
    request(panel, type="set", epochs="2.5", learning_rate="")
    assert panel.widget.status["refusal"] == "Epochs must be a whole number, not '2.5'."
    run.set.assert_not_called()


def test_a_refusal_shows_until_the_next_control(panel, run):
    run.set.side_effect = ClusterError("Epochs must be positive.")
    request(panel, type="set", epochs="-1", learning_rate="")
    assert panel.widget.status["refusal"] == "Epochs must be positive."
    panel.update([Refused("The rate follows a schedule.")])
    assert panel.widget.status["refusal"] == "The rate follows a schedule."
    request(panel, type="control", action="pause")
    assert panel.widget.status["refusal"] == ""


def test_a_change_of_state_is_never_held_back(panel):
    panel.update([StateChanged(State.RUNNING)])
    panel.update([StateChanged(State.PAUSED)])
    assert panel.widget.status["state"] == "paused"


def test_the_place_in_line_shows_only_while_queued(panel):
    panel.update([Queued(3, 4)])
    panel.update([Queued(2, 5)])
    assert panel.widget.status["queued"].items() >= {"place": 2, "waiting": 5}.items()
    panel.update([StateChanged(State.STARTING)])
    assert panel.widget.status["queued"] is None


def test_a_recovery_says_what_happened_and_drops_lost_ranks(panel, run):
    panel.update([RankStatus(rank, "host", [], 0) for rank in range(3)])
    panel.update([StateChanged(State.RECOVERING), Notice("Rank 2 was lost.")])
    assert panel.widget.status["recovery"] == "Rank 2 was lost."
    request(panel, type="control", action="stop")
    run.stop.assert_called_once()
    panel.update([Formed(2, 2), StateChanged(State.RUNNING)])
    assert panel.widget.status["recovery"] == ""
    assert [rank["rank"] for rank in panel.widget.status["ranks"]] == [0, 1]


def test_the_text_line_shows_the_queue_and_a_recovery(monkeypatch):
    monkeypatch.setattr(text, "REDRAW_SECONDS", -1)
    view = text.TextProgress("digits", output := Mock())
    view.update([Queued(2, 5)])
    view.update([Progress(epoch=1, epochs=3, samples_per_second=9), StateChanged(State.RECOVERING)])
    assert output.set_status.call_args_list == [
        call("digits queued, place 2 of 5 in line"),
        call("digits recovering, epoch 1/3"),
    ]


def test_points_held_back_are_sent_by_a_later_empty_update(panel, clock):
    panel.update([scalars([1.0])])
    panel.update([scalars([2.0], start=1)])
    assert panel.widget.curves["charts"][0]["lines"][0]["total"] == 1
    clock.now += 1
    panel.update([])
    assert panel.widget.curves["charts"][0]["lines"][0]["total"] == 2


def test_a_million_points_stay_within_the_message_limits(panel, clock):
    sizes = []
    panel.widget.observe(lambda change: sizes.append(len(change.new["points"])), "curves")
    values = [math.sin(step) for step in range(500)]
    seconds, keys = 5, [f"scalar{n}" for n in range(20)]
    for tick in range(20 * seconds):
        clock.now = tick / 20
        panel.update([scalars(values, key, start=500 * tick) for key in keys])

    assert 1 < len(sizes) <= 4 * seconds
    assert sum(sizes) / seconds < 300_000


@pytest.mark.parametrize(
    ("speeds", "stragglers"),
    [([100, 50], [1]), ([100, 95, 90], []), ([10, 100, 100, None], [0]), ([100], [])],
)
def test_stragglers_are_marked(panel, speeds, stragglers):
    panel.update([RankStatus(rank, "host", [], 0, speed) for rank, speed in enumerate(speeds)])
    assert panel.widget.status["stragglers"] == stragglers


def test_status_is_strict_json_even_with_nan(panel):
    panel.update([Progress(step=1, learning_rate=math.nan, seconds_left=math.inf)])
    status = json.loads(json.dumps(panel.widget.status, allow_nan=False))
    assert status["progress"]["learning_rate"] is None


@pytest.mark.parametrize(
    "values", [[2.0, 1.0], [0.0], [math.nan], [1.0, math.inf, 2.0], [1e308, -1e308], [5e-324, 0.0]]
)
def test_the_final_output_needs_no_kernel(panel, monkeypatch, values):
    panel.update([scalars(values)])
    output = final_output(panel, monkeypatch)

    assert set(output) == {"text/plain", "text/html", "image/png"}
    assert f"batch_loss: train {values[-1]:.4g}" in output["text/plain"]
    assert "<digits>" not in output["text/html"]
    picture = Image.open(io.BytesIO(base64.b64decode(output["image/png"])))
    assert len(picture.getcolors()) > 2


def test_a_trivial_run_leaves_one_line(panel, monkeypatch):
    output = final_output(panel, monkeypatch)
    assert output["text/plain"] == "<digits>: finished"
    assert "image/png" not in output


def test_a_missing_bundle_gives_the_fix(run, monkeypatch, tmp_path):
    monkeypatch.setattr(widget, "BUNDLE", tmp_path)
    with pytest.raises(ClusterError, match="SKIP_JUPYTER_BUILDER"):
        Panel("digits", run)


def test_output_is_fetched_by_rank(panel, run, monkeypatch):
    monkeypatch.setattr(panel.widget, "send", send := Mock())
    run.logs = lambda rank: f"waiting\rrank {rank}!"
    request(panel, type="logs", rank=1)
    send.assert_called_once_with({"type": "logs", "rank": 1, "text": "rank 1!"})


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("one\r\ntwo\n", "one\ntwo\n"),
        ("12345\rab", "ab345"),
        ("1/2\b\b\b\b\b2/2", "2/2"),
        ("\x1b[1;32mgreen\x1b[0m", "green"),
        ("long line\r\x1b[Kshort", "short"),
        ("long line\x1b[2K\rshort", "short    "),
    ],
)
def test_output_reads_as_on_a_terminal(written, shown):
    assert screen_text(written) == shown


def test_long_output_keeps_its_end_and_says_so():
    shown = screen_text("line\n" * MAX_CHARACTERS + "last")
    assert shown.startswith("[Earlier output")
    assert shown.endswith("last")
    assert len(shown) < MAX_CHARACTERS + 100
