import base64
import io
import json
import math
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest
from PIL import Image

from nbcluster import Run
from nbcluster.client.run.record import Detached
from nbcluster.notebook.panel import channel, live, picture
from nbcluster.notebook.panel import panel as panel_module
from nbcluster.notebook.panel.panel import Panel
from nbcluster.notebook.panel.terminal import MAX_CHARACTERS, screen_text
from nbcluster.notebook.views import text
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import (
    Answered,
    Applied,
    Asked,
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
def posted(monkeypatch):
    """What the extension is sent."""
    posted = []
    monkeypatch.setattr(channel, "_extension", lambda *message: posted.append(message))
    return posted


@pytest.fixture
def panel(run, clock, posted):
    panel = Panel("<digits>", run, "%cluster attach '<digits>'")
    panel.channel.open("")
    yield panel
    panel.channel.close()


def request(panel, **content):
    panel.channel.receive(content)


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
    run.set.assert_called_once_with(learning_rate=3e-4)


def test_a_field_that_is_no_number_says_why(panel, run):
    request(panel, type="set", epochs="2.5", learning_rate="")
    assert panel.status["refusal"] == "Epochs must be a whole number, such as 20, not '2.5'."
    run.set.assert_not_called()


def test_a_refusal_shows_until_the_next_control(panel, run):
    run.set.side_effect = ClusterError("Epochs must be positive.")
    request(panel, type="set", epochs="1", learning_rate="")
    assert panel.status["refusal"] == "Epochs must be positive."
    panel.update([Refused("The rate follows a schedule.")])
    assert panel.status["refusal"] == "The rate follows a schedule."
    request(panel, type="control", action="pause")
    assert panel.status["refusal"] == ""


def test_a_change_of_state_is_never_held_back(panel):
    panel.update([StateChanged(State.RUNNING)])
    panel.update([StateChanged(State.PAUSED)])
    assert panel.status["state"] == "paused"


def test_the_place_in_line_shows_only_while_queued(panel):
    panel.update([Queued(3, 4)])
    panel.update([Queued(2, 5)])
    assert panel.status["queued"].items() >= {"place": 2, "waiting": 5}.items()
    panel.update([StateChanged(State.STARTING)])
    assert panel.status["queued"] is None


def test_a_recovery_says_what_happened_and_drops_lost_ranks(panel, run):
    panel.update([RankStatus(rank, "host", [], 0) for rank in range(3)])
    panel.update([StateChanged(State.RECOVERING), Notice("Rank 2 was lost.")])
    panel.update([Notice("Waiting for workers.")])
    assert panel.status["recovery"] == "Rank 2 was lost. Waiting for workers."
    request(panel, type="control", action="stop")
    run.stop.assert_called_once()
    panel.update([Formed(2, 2), StateChanged(State.RUNNING)])
    assert panel.status["recovery"] == ""
    assert [rank["rank"] for rank in panel.status["ranks"]] == [0, 1]


def test_a_prompt_shows_at_once_and_until_it_is_answered(panel):
    panel.update([])
    panel.update([Asked(1, 1, "debugger")])
    assert panel.status["prompt"].startswith("It waits in the debugger, on rank 1.")
    assert "`%cluster attach '<digits>'`" in panel.status["prompt"]
    panel.update([Answered(1)])
    assert panel.status["prompt"] == ""


def test_the_text_line_shows_the_queue_and_a_recovery(monkeypatch):
    monkeypatch.setattr(text, "REDRAW_SECONDS", -1)
    view = text.TextProgress("digits", output := Mock())
    view.update([Queued(2, 5)])
    view.update([Progress(epoch=1, epochs=3, samples_per_second=9), StateChanged(State.RECOVERING)])
    assert output.set_status.call_args_list == [
        call("digits queued, place 2 of 5 in line"),
        call("digits recovering, epoch 1/3"),
    ]


@pytest.mark.parametrize(("losses", "said"), [([2, 1], 0), ([2, math.nan], 1), ([math.nan], 0)])
def test_the_text_line_names_a_fork_where_there_is_an_epoch_to_go_back_to(losses, said):
    view = text.TextProgress("digits", output := Mock())
    view.update([scalars(losses, "train/epoch_loss")])
    view.close()
    assert str(output.keep_status.call_args_list).count("%cluster fork digits epoch=N") == said


def test_points_held_back_are_sent_by_a_later_empty_update(panel, clock):
    panel.update([scalars([1.0])])
    panel.update([scalars([2.0], start=1)])
    assert panel.curves["charts"][0]["lines"][0]["total"] == 1
    clock.now += 1
    panel.update([])
    assert panel.curves["charts"][0]["lines"][0]["total"] == 2


def test_a_million_points_stay_within_the_message_limits(panel, clock, posted):
    values = [math.sin(step) for step in range(500)]
    seconds, keys = 5, [f"scalar{n}" for n in range(20)]
    for tick in range(20 * seconds):
        clock.now = tick / 20
        panel.update([scalars(values, key, start=500 * tick) for key in keys])

    sizes = [len(buffers[0]) for _, buffers in posted if buffers]
    assert 1 < len(sizes) <= 4 * seconds
    assert sum(sizes) / seconds < 300_000


@pytest.mark.parametrize(
    ("speeds", "stragglers"),
    [([100, 50], [1]), ([100, 95, 90], []), ([10, 100, 100, None], [0]), ([100], [])],
)
def test_stragglers_are_marked(panel, speeds, stragglers):
    panel.update([RankStatus(rank, "host", [], 0, speed) for rank, speed in enumerate(speeds)])
    assert panel.status["stragglers"] == stragglers


def test_status_is_strict_json_even_with_nan(panel):
    panel.update([Progress(step=1, learning_rate=math.nan, seconds_left=math.inf)])
    status = json.loads(json.dumps(panel.status, allow_nan=False))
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


def test_output_is_fetched_by_rank(panel, run, posted):
    run.logs = lambda rank: f"waiting\rrank {rank}!"
    request(panel, type="logs", rank=1)
    assert posted[-1][0].items() >= {"type": "logs", "rank": 1, "text": "rank 1!"}.items()


@pytest.mark.parametrize("epochs", ["many", "0", "1e99", str(2**40)])
def test_bad_epochs_do_not_cost_a_good_rate(panel, run, epochs):
    request(panel, type="set", epochs=epochs, learning_rate="0.5")
    run.set.assert_called_once_with(learning_rate=0.5)
    assert panel.status["refusal"] == f"Epochs must be a whole number, such as 20, not {epochs!r}."


def test_a_page_that_missed_the_curves_is_sent_them(panel, posted):
    panel.update([scalars([1.0])])
    request(panel, type="sync", number=-1)
    message, [points] = posted[-1]
    assert (message["curves"]["charts"][0]["title"], len(points)) == ("batch_loss", 32)
    request(panel, type="sync", number=message["number"])
    assert (posted[-1][0]["curves"], posted[-1][1]) == (None, [])


def test_a_quiet_run_is_still_heard_from(panel, clock, posted):
    for tick in range(41):
        clock.now = tick / 4
        panel.update([])
    assert len(posted) == 11


def test_a_live_output_is_true_with_no_kernel(panel, monkeypatch):
    monkeypatch.setattr(live, "DisplayHandle", lambda: handle)
    handle = Mock()
    panel.show()
    data = handle.display.call_args.args[0]
    assert set(data) == {channel.LIVE_MIME, "text/plain", "text/html"}
    assert data["text/plain"].startswith("<digits> was in progress at")
    assert data["text/plain"].endswith("%cluster attach '<digits>'")
    assert "<digits>" not in data["text/html"]


def test_a_detached_run_is_not_called_failed(panel, monkeypatch):
    monkeypatch.setattr(live, "DisplayHandle", lambda: handle)
    handle = Mock()
    panel.show()
    panel.update([Detached(State.FAILED, Outcome())])
    panel.close()
    assert panel.status["state"] == "detached"
    text = handle.update.call_args.args[0]["text/plain"]
    assert (text.splitlines()[0], "%cluster attach" in text) == ("<digits>: detached", True)


def test_panels_share_their_code_and_replaced_ones_are_closed(run, monkeypatch):
    made = []
    for execution in range(25):
        monkeypatch.setattr(channel, "_current_cell", lambda n=execution: ("cell", str(n)))
        channel.forget_cell()
        made.append(Panel("digits", run).channel)
        made[-1].open("")
    assert [each.id in channel.channels for each in made] == [False] * 24 + [True]
    assert [bool(each._widget.comm) for each in made] == [False] * 24 + [True]
    assert len({each._widget.carrier for each in made}) == 1
    assert len(json.dumps(made[-1]._widget.get_state())) < 3000
    made[-1].close()


def test_the_picture_labels_its_marks_and_tells_its_ticks_apart(panel, monkeypatch):
    written = []
    monkeypatch.setattr(
        picture._Canvas, "text", lambda _, x, y, text, *a, **k: written.append(text)
    )
    panel.update([scalars([0.99991, 0.99992, 0.99994]), Applied("epochs = 9", 0.5, 1)])
    assert "epochs = 9, at epoch 0.5" in final_output(panel, monkeypatch)["text/plain"]
    assert {"epochs = 9", "0.99991", "0.99992", "0.99993", "0.99994"} <= set(written)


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
