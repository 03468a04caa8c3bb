"""Opens one step of an image, a histogram or text, at a size that fits a message."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from nbcluster.protocol.media import Media

MOST_IMAGES = 12
MOST_CHARACTERS = 20_000
BINS = 40
_LONGEST_SIDE = 1400


class UnreadableError(Exception):
    """Its message is for the user."""


@dataclass
class Picture:
    data: bytes
    mime: str
    # As the cell wrote it.
    width: int
    height: int
    is_reduced: bool


@dataclass
class Histogram:
    low: float
    high: float
    # Each bin's share of the values, and the same for the series' first step, if this is another.
    shares: list[float]
    first: list[float] | None
    count: int
    smallest: float
    largest: float


def title(media: Media) -> str:
    # PyTorch adds this to a text's tag.
    tag = media.tag.removesuffix("/text_summary") if media.kind == "text" else media.tag
    return f"{media.folder}/{tag}" if media.folder else tag


def pictures(media: Media, most_bytes: int) -> tuple[list[Picture], int]:
    """The first of the step's images, and how many it has."""
    value = _value(media)
    # TensorFlow's tensor begins with the width and the height.
    encoded = (
        [value.image.encoded_image_string]
        if value.HasField("image")
        else value.tensor.string_val[2:]
    )
    shown = encoded[:MOST_IMAGES]
    try:
        return [_picture(data, most_bytes // len(shown)) for data in shown], len(encoded)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableError("This image is too large to show, or is not an image.") from error


def text(media: Media, most: int = MOST_CHARACTERS) -> str:
    """A list has a line for each item, and a table one for each row."""
    tensor = _value(media).tensor
    items = [item.decode(errors="replace") for item in tensor.string_val]
    shape = tensor.tensor_shape.dim
    width = max(shape[-1].size, 1) if len(shape) > 1 else 1
    whole = "\n".join("\t".join(items[at : at + width]) for at in range(0, len(items), width))
    if len(whole) <= most:
        return whole
    return f"{whole[:most]}\n[{len(whole) - most:,} more characters are in the event files.]"


def histogram(steps: Sequence[Media], shown: Media) -> Histogram:
    """In equal bins that it shares with the first step, so that the change shows."""
    own = _buckets(shown)
    try:
        first = None if shown is steps[0] else _buckets(steps[0])
    except UnreadableError:
        first = None
    every = own if first is None else np.concatenate([own, first])
    low, high = float(every[:, 0].min()), float(every[:, 1].max())
    if high - low <= abs(high) * 1e-9:
        low, high = low - max(abs(low), 1) / 2, high + max(abs(high), 1) / 2
    edges = np.linspace(low, high, BINS + 1)
    return Histogram(
        *(low, high, _shares(own, edges), None if first is None else _shares(first, edges)),
        *(round(own[:, 2].sum()), float(own[:, 0].min()), float(own[:, 1].max())),
    )


def _value(media: Media) -> Any:
    # Here, because the import is slow and most runs write no media.
    from tensorboard.compat.proto.summary_pb2 import Summary

    return Summary.Value.FromString(media.value)


def _picture(data: bytes, most_bytes: int) -> Picture:
    image: Image.Image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF"))
    width, height = image.size
    if len(data) <= most_bytes:
        return Picture(data, Image.MIME[image.format or ""], width, height, is_reduced=False)
    flat = Image.new("RGBA", image.size, "white")
    flat.alpha_composite(image.convert("RGBA"))
    image, side = flat.convert("RGB"), min(max(image.size), _LONGEST_SIDE)
    while True:
        image.thumbnail((side, side))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        if jpeg.tell() <= most_bytes or side == 1:
            return Picture(jpeg.getvalue(), "image/jpeg", width, height, is_reduced=True)
        side = max(int(0.9 * side * math.sqrt(most_bytes / jpeg.tell())), 1)


def _buckets(media: Media) -> Any:
    """A row for each that holds anything: its left edge, its right edge and its count."""
    value = _value(media)
    if value.HasField("histo"):
        histo = value.histo
        rights = np.clip(list(histo.bucket_limit), histo.min, histo.max)
        rows = np.column_stack([np.append(histo.min, rights)[:-1], rights, list(histo.bucket)])
    else:
        from tensorboard.util.tensor_util import make_ndarray

        try:
            rows = make_ndarray(value.tensor).astype(np.float64).reshape(-1, 3)
        except (TypeError, ValueError) as error:
            raise UnreadableError("This is not a histogram.") from error
    # Nearer the largest float, the span of the bins would overflow.
    if not (np.abs(rows) < 1e300).all():
        raise UnreadableError("The values include NaN or infinity.")
    if not (rows[:, 2] > 0).any():
        raise UnreadableError("There are no values, or none that is finite.")
    return rows[rows[:, 2] > 0]


def _shares(buckets: Any, edges: Any) -> list[float]:
    left, right, counts = buckets.T
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # How much of each bucket lies below each inner edge. One with no width is a single value.
        below = np.nan_to_num(np.clip((edges[1:-1, None] - left) / (right - left), 0, 1))
    shares = np.diff([0, *(below @ counts / counts.sum()), 1])
    return [round(float(share), 6) for share in shares]
