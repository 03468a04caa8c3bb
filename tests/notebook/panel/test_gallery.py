"""What a page is told of a run's images, histograms and text, and what a notebook saves of them."""

import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.util.tensor_util import make_tensor_proto

from nbcluster.client.run.album import Album
from nbcluster.notebook.panel import contents, gallery, saved_media
from nbcluster.protocol.media import Media

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    time = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: 0.0)
    monkeypatch.setattr(gallery, "time", time)
    monkeypatch.setattr(gallery, "_pace", gallery._Pace())
    return clock


def media(kind, tensor=None, tag="x", number=1, **fields):
    fields |= {} if tensor is None else {"tensor": make_tensor_proto(tensor)}
    value = Summary.Value(tag=tag, **fields).SerializeToString()
    return Media(kind, "", tag, number, 10 * number, 0.0, value)


def images(side, count=1, **options):
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), "uint8")
    Image.fromarray(noise).save(png := io.BytesIO(), "PNG", compress_level=0)
    return media("image", [b"1", b"1", *[png.getvalue()] * count], **options)


def album_of(*written):
    album = Album()
    for each in written:
        album.add(each)
    return album


def ask(album, shown):
    reply, buffers = gallery.answer(album, {"series": shown.series, "number": shown.number})
    return json.loads(json.dumps(reply, allow_nan=False)), b"".join(buffers)


def test_a_small_image_comes_as_it_was_written():
    reply, data = ask(album_of(written := images(8, count=2)), written)
    first, second = reply["images"]
    assert first == second
    assert (first["width"], first["is_reduced"], reply["step"]) == (8, False, 10)
    assert data[: first["bytes"]] in written.value


@pytest.mark.parametrize(("side", "count"), [(1000, 1), (200, 30)])
def test_large_images_are_reduced_to_fit_a_message(side, count):
    reply, data = ask(album_of(written := images(side, count)), written)
    assert len(data) <= gallery.MOST_STEP_BYTES
    assert (len(reply["images"]), reply["total"]) == (min(count, 12), count)
    assert (reply["images"][0]["width"], reply["images"][0]["is_reduced"]) == (side, True)
    assert Image.open(io.BytesIO(data)).width > side / 3


@pytest.mark.parametrize("written", [images(280), media("text", "a")], ids=["large", "small"])
def test_a_page_that_asks_without_rest_stays_within_the_limits(clock, written):
    album, sizes = album_of(written), []
    while clock.now < 103:
        reply, data = ask(album, written)
        clock.now += reply.get("wait", 0) + 1e-4
        sizes.append(len(data) + len(json.dumps(reply)))
    assert 3 < len(sizes) < 3 * 150
    assert sum(sizes) < 3 * 650_000


def test_the_kinds_take_turns_and_can_be_filtered_and_paged():
    kernels = [media("histogram", [[0.0, 1, 2]], f"dense_{n}/kernel") for n in range(8)]
    album = album_of(*kernels, media("text", "a", "Notes/text_summary"), images(2, tag="digit"))

    def titles(words, page=0):
        reply, _ = gallery.answer(album, {"filter": words, "page": page})
        return [each["title"] for each in reply["listed"]]

    assert titles("")[:4] == ["digit", "dense_0/kernel", "Notes", "dense_1/kernel"]
    assert titles("histograms", page=99) == ["dense_6/kernel", "dense_7/kernel"]
    assert (titles("notes"), titles("KERNEL _3"), titles("?")) == (
        ["Notes"],
        ["dense_3/kernel"],
        [],
    )


def test_a_step_that_has_been_dropped_gives_the_nearest_and_says_which():
    album = album_of(*(media("text", str(n), number=n) for n in range(1, 1001)))
    reply, _ = ask(album, media("text", "", number=11))
    assert (reply["number"], reply["step"], reply["text"]) == (9, 90, "9")
    album.release()
    assert ask(album, media("text", ""))[0]["problem"] == "This is no longer kept."


def test_a_table_of_text_has_rows_and_long_text_is_cut():
    assert contents.text(media("text", [["a", "b"], ["c", "d"]])) == "a\tb\nc\td"
    assert contents.text(media("text", [b"\xff", b"b"])) == "\ufffd\nb"
    cut = contents.text(media("text", "x" * 1_000_000))
    assert cut.endswith("x\n[980,000 more characters are in the event files.]")


def test_a_histogram_shares_its_bins_with_the_first_step():
    first = media("histogram", [[0.0, 1, 10]])
    later = media("histogram", [[2.0, 3, 30], [3, 4, 10]], number=2)
    found = contents.histogram([first, later], later)
    assert (found.low, found.high, found.count, found.smallest) == (0, 4, 40, 2)
    assert found.first == pytest.approx([0.1] * 10 + [0] * 30)
    assert found.shares == pytest.approx([0] * 20 + [0.075] * 10 + [0.025] * 10)


@pytest.mark.parametrize(
    "written",
    [
        media("histogram", [[5.0, 5, 0], [5, 5, 7]]),
        media("histogram", histo=HistogramProto(min=5, max=5, bucket_limit=[4, 6], bucket=[0, 7])),
    ],
    ids=["tensorflow", "torch"],
)
def test_equal_values_fill_one_bin_in_the_middle(written):
    found = contents.histogram([written], written)
    assert (found.count, found.smallest, found.largest) == (7, 5, 5)
    assert found.shares.index(1) in (19, 20)


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        (media("histogram", [[math.nan, math.inf, 4]]), "NaN or infinity"),
        (media("histogram", [[0.0, 0, 0]]), "no values"),
        (media("histogram", [1.0, 2]), "not a histogram"),
        (media("image", ["1", "1", f"<svg>{MARKUP}</svg>"]), "not an image"),
    ],
)
def test_what_cannot_be_shown_says_why(written, problem):
    assert problem in ask(album_of(written), written)[0]["problem"]
    assert problem in saved_media.latest(album_of(written))[1]


def test_a_saved_notebook_has_the_latest_of_each_kind_and_text_stays_text():
    album = album_of(
        *(images(400, tag=f"image{n}") for n in range(8)),
        media("histogram", [[0.0, 1, 2]], f'"{MARKUP}'),
        *(media("text", text, number=n) for n, text in enumerate(["old", MARKUP], 1)),
    )
    lines, page = saved_media.latest(album)
    assert "x, at step 20: text" in lines
    assert lines.endswith("4 more images, histograms or texts are in the run's event files.")
    assert (page.count("<img"), page.count("&lt;script&gt;")) == (5, 3)
    assert "<script" not in page
    assert len(page) < 300_000
