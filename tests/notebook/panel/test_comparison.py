import base64
import io
import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from PIL import Image

from nbcluster.notebook.panel.comparison import Comparison
from nbcluster.protocol.events import Ended, Scalars, State
from nbcluster.protocol.spec import Outcome


def run(name, ended=True, **series):
    events = [
        Scalars({key.replace("__", "/"): [(step, value, 0.0) for step, value in enumerate(values)]})
        for key, values in series.items()
    ]
    events += [Ended(State.FINISHED, Outcome())] * ended
    return SimpleNamespace(name=name, events=events, events_from=lambda start: events[start:])


@pytest.fixture
def comparison():
    made = Comparison(
        [
            run("<a>", train__epoch_loss=[2, 1]),
            run("b", train__epoch_loss=[3, math.nan], validation__epoch_loss=[4]),
            run("b", score=range(100_000)),
        ]
    )
    made.update()
    return made


def test_a_run_has_one_colour_in_every_chart(comparison):
    drawn = {
        chart["title"]: {line["name"]: line["color"] for line in chart["lines"]}
        for chart in comparison.curves["charts"]
    }
    assert drawn == {
        "epoch_loss (train)": {"<a>": 0, "b": 1},
        "epoch_loss (validation)": {"b": 1},
        "score": {"b (2)": 2},
    }


def test_the_output_needs_no_kernel(comparison):
    data, _ = comparison.picture()
    assert data["text/plain"].splitlines() == [
        "Comparing <a>, b, b (2)",
        "last value               <a>  b    b (2)",
        "epoch_loss (train)       1    nan  -",
        "epoch_loss (validation)  -    4    -",
        "score                    -    -    1e+05",
    ]
    assert "<a>" not in data["text/html"]
    assert len(Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).getcolors()) > 2


def test_a_zoom_gets_every_point_in_it(comparison, monkeypatch):
    monkeypatch.setattr(comparison.channel, "post", send := Mock())
    request = {"type": "detail", "title": "score", "window": [100, 200]}
    comparison.channel.receive(request)
    (line,) = send.call_args.args[0]["charts"][0]["lines"]
    # One more on each side, to run out of the frame.
    assert line["length"] == 103


def test_a_run_that_has_just_begun_is_drawn_once_it_has_points():
    comparison = Comparison([new := run("new", ended=False)])
    assert "still in progress: new. No points so far: new" in comparison.text()
    new.events += run("new", score=[1]).events
    comparison.update()
    assert [chart["title"] for chart in comparison.curves["charts"]] == ["score"]
    assert (comparison.status["runs"][0]["state"], comparison.status["closed"]) == (
        "finished",
        True,
    )
