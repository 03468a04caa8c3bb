import base64
import io
import math
from unittest.mock import Mock

import pytest
from PIL import Image

from nbcluster.client.run.record import RunRecord
from nbcluster.notebook.panel.comparison import Comparison
from nbcluster.protocol.events import Scalars


def record(name, **series):
    made = RunRecord(name)
    for key, values in series.items():
        points = [(step, value, 0.0) for step, value in enumerate(values)]
        made.apply(Scalars({key.replace("__", "/"): points}))
    return made


@pytest.fixture
def comparison():
    made = Comparison(
        [
            record("<a>", train__epoch_loss=[2, 1]),
            record("b", train__epoch_loss=[3, math.nan], validation__epoch_loss=[4]),
            record("b", score=range(100_000)),
        ]
    )
    made.output(interactive=True)
    yield made
    made.widget.close()


def test_a_run_has_one_colour_in_every_chart(comparison):
    drawn = {
        chart["title"]: {line["name"]: line["color"] for line in chart["lines"]}
        for chart in comparison.widget.curves["charts"]
    }
    assert drawn == {
        "epoch_loss (train)": {"<a>": 0, "b": 1},
        "epoch_loss (validation)": {"b": 1},
        "score": {"b (2)": 2},
    }


def test_the_output_needs_no_kernel(comparison):
    data, _ = comparison.output(interactive=False)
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
    monkeypatch.setattr(comparison.widget, "send", send := Mock())
    request = {"type": "detail", "title": "score", "window": [100, 200]}
    comparison.widget._handle_custom_msg(request, [])
    (line,) = send.call_args.args[0]["charts"][0]["lines"]
    # One more on each side, to run out of the frame.
    assert line["length"] == 103
