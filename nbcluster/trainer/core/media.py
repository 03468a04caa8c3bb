"""The images, histograms and text that wait to be sent, at a pace that spares the network."""

import time
from typing import Any

from nbcluster.protocol.media import Kind, Media, Spread

BYTES_PER_SECOND = 1_000_000
LONGEST_WAIT_SECONDS = 5

_PLUGINS: dict[str, Kind] = {"images": "image", "histograms": "histogram", "text": "text"}
_FIELDS: dict[str, Kind] = {"image": "image", "histo": "histogram"}


def kind_of(value: Any) -> Kind | None:
    """Of a `Summary.Value`. TensorFlow names a plugin, and PyTorch mostly fills an older field."""
    plugin = value.metadata.plugin_data.plugin_name
    return _FIELDS.get(value.WhichOneof("value")) or _PLUGINS.get(plugin)


class MediaQueue:
    """What the scheduler would no longer keep by the time that it is due is never sent."""

    def __init__(self) -> None:
        self._spread: Spread[tuple[str, int]] = Spread()
        self._waiting: dict[tuple[str, int], Media] = {}
        self._due = 0.0

    def add(self, media: Media) -> None:
        if not self._spread.is_new(media):
            return
        key = media.series, media.number
        self._waiting[key] = media
        for dropped in self._spread.add(media, key):
            self._waiting.pop(dropped, None)

    def take(self, *, is_paced: bool) -> list[Media]:
        now = time.monotonic()
        if is_paced and now < self._due:
            return []
        taken, self._waiting = list(self._waiting.values()), {}
        seconds = sum(len(media.value) for media in taken) / BYTES_PER_SECOND
        self._due = now + min(seconds, LONGEST_WAIT_SECONDS)
        return taken
