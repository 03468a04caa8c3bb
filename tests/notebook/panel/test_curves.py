import io
import math
from array import array

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nbcluster.client.run.record import Series
from nbcluster.notebook.panel import curves, picture


def series_of(values, steps=None):
    return Series(array("q", steps or range(len(values))), array("d", values))


def test_train_and_validation_share_a_chart_and_loss_comes_first():
    charts = curves.group(
        [
            "custom/norm",
            "train/batch_loss",
            "train/epoch_accuracy",
            "validation/epoch_loss",
            "train/epoch_loss",
        ]
    )
    assert [(chart.title, chart.axis, list(chart.keys)) for chart in charts] == [
        ("epoch_loss", "epoch", ["train", "validation"]),
        ("epoch_accuracy", "epoch", ["train"]),
        ("batch_loss", "batch", ["train"]),
        ("custom/norm", "step", [""]),
    ]


def test_epochs_count_from_one():
    assert curves.thin(series_of([0.9, 0.5]), "epoch", 100)[:, 0].tolist() == [1, 2]


def test_steps_written_out_of_order_are_sorted():
    points = curves.thin(series_of([3.0, 1.0, 2.0], steps=[30, 10, 20]), "step", 100)
    assert points[:, :2].tolist() == [[10, 1], [20, 2], [30, 3]]


@settings(deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=300), st.integers(5, 40))
def test_thinning_keeps_real_points_with_the_ends_and_extremes(values, limit):
    steps, kept, _, counts = curves.thin(series_of(values), "step", limit).T

    assert len(steps) <= limit
    assert (steps[0], steps[-1], counts.sum()) == (0, len(values) - 1, len(values))
    np.testing.assert_array_equal(kept, np.array(values)[steps.astype(int)])
    assert np.isfinite(kept).all() == np.isfinite(values).all()
    if finite := [value for value in values if math.isfinite(value)]:
        assert min(finite) in kept
        assert max(finite) in kept


def test_a_spike_does_not_bias_the_means_that_smoothing_uses():
    means = curves.thin(series_of([8.0, *[0.0] * 7] * 125), "step", 50)[:, 2]
    assert set(means) == {1.0}


def test_a_window_has_every_point_and_one_beyond_each_edge():
    points = curves.thin(series_of([0.0] * 10_000), "step", 100, window=(500, 510))
    assert points[:, 0].tolist() == list(range(499, 512))


def test_a_message_stays_bounded_with_many_long_series():
    long = series_of(range(5_000))
    series = {f"layer{n}": long for n in range(curves.MAX_CHARTS)}
    index, points = curves.pack(curves.group(series), series)

    count = sum(line["length"] for chart in index for line in chart["lines"])
    assert len(points) == 32 * count
    assert 0 < count <= curves.POINTS_PER_MESSAGE


def test_a_dashed_line_has_gaps_in_the_saved_picture():
    series = {"a": Series(array("q", range(4)), array("d", [1, 1, 1, math.nan]))}

    def ink(**looks):
        png, _ = picture.draw([curves.Chart("a", "step", {"": "a"}, **looks)], series, [])
        red, _, blue = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)[90:].T
        return (blue - red > 100).sum()

    assert 0.3 < ink(dashed={""}) / ink() < 0.7
