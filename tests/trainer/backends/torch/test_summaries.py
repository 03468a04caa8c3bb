"""What a `SummaryWriter` is given shows in the panel, and in its own folder."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nbcluster.notebook.panel import contents

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


def test_images_figures_histograms_and_text_arrive_from_rank_0(cells, folder):
    run = cells.remote("""
        from matplotlib.figure import Figure
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("tb/own") as writer:
            for step in (3, 4):
                writer.add_image("one", torch.rand(3, 5, 7), step)
                writer.add_images("many", torch.rand(4, 3, 5, 7), step)
                writer.add_figure("figure", Figure((2, 1), dpi=50), step, close=False)
                writer.add_histogram("values", torch.linspace(-1, step, 100), step)
                writer.add_text("words", f"<b>rank {nbcluster.rank()}</b>", step)
        del writer
    """)
    series = {contents.title(steps[0]): steps for steps in run._tracker.album.series()}
    assert {title: [media.step for media in steps] for title, steps in series.items()} == {
        f"own/{tag}": [3, 4] for tag in ("one", "many", "figure", "values", "words")
    }
    for tag, size in {"one": (7, 5), "many": (28, 5), "figure": (100, 50)}.items():
        [picture], _ = contents.pictures(series[f"own/{tag}"][-1], 10_000)
        assert (picture.width, picture.height) == size
    histogram = contents.histogram(series["own/values"], series["own/values"][-1])
    assert (histogram.count, histogram.smallest, histogram.largest) == (100, -1, 4)
    assert histogram.shares == pytest.approx([1 / contents.BINS] * contents.BINS, abs=0.011)
    assert contents.text(series["own/words"][-1]) == "<b>rank 0</b>"

    for place in (folder / "tb/own", run.logdir / "own"):
        files = EventAccumulator(str(place), size_guidance={"histograms": 0}).Reload()
        assert [image.step for image in files.Images("figure")] == [3, 4]
        assert [each.step for each in files.Histograms("values")] == [3, 4]
