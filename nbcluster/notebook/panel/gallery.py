"""Answers a page's questions about a run's images, histograms and text, one step at a time."""

import dataclasses
import itertools
import threading
import time
from collections import defaultdict
from typing import Any

from nbcluster.client.run.album import Album
from nbcluster.notebook.panel import contents
from nbcluster.protocol.media import Media

PAGE_SIZE = 6
MOST_STEP_BYTES = 250_000
# For all panels together. The curves and the cell's own output share Jupyter's 1 MB a second.
BYTES_PER_SECOND = 400_000
MESSAGES_PER_SECOND = 50
# Reducing large images may take this share of the kernel's time.
TIME_SHARE = 0.3
# After a rest, this much may go at once.
BURST_SECONDS = 1.0

Reply = tuple[dict[str, Any], list[bytes]]


class _Pace:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def wait(self) -> float:
        return max(self._free_at - time.monotonic(), 0)

    def spend(self, size: int, seconds: float) -> None:
        cost = max(size / BYTES_PER_SECOND, 1 / MESSAGES_PER_SECOND, seconds / TIME_SHARE)
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - BURST_SECONDS) + cost


_pace = _Pace()


def describe(album: Album) -> dict[str, Any] | None:
    """For the panel's status. The page asks for the rest when this changes."""
    if not album.version:
        return None
    return {"version": album.version, "series": len(album), "has_lost": album.has_lost_series}


def in_order(album: Album) -> list[list[Media]]:
    """The kinds take turns, so that many of one never hide another."""
    by_kind: defaultdict[str, list[list[Media]]] = defaultdict(list)
    for steps in album.series():
        by_kind[steps[0].kind].append(steps)
    turns = itertools.zip_longest(*(by_kind[kind] for kind in ("image", "histogram", "text")))
    return [steps for turn in turns for steps in turn if steps]


def answer(album: Album, question: dict[str, Any]) -> Reply:
    """A page that asks too fast is told how long to wait."""
    head = {"type": "media", "id": question.get("id")}
    if wait := _pace.wait():
        return head | {"wait": wait}, []
    started = time.thread_time()
    buffers: list[bytes] = []
    match question:
        case {"filter": str(words), "page": int(page)}:
            reply = _page(album, words, page)
        case {"series": str(series), "number": int(number)}:
            reply, buffers = _step(album.steps(series), number)
        case _:
            reply = {}
    # Jupyter's encoder may write six bytes for a character.
    size = len(ascii(reply)) + sum(map(len, buffers))
    _pace.spend(size, time.thread_time() - started)
    return head | reply, [b"".join(buffers)] if buffers else []


def _page(album: Album, words: str, page: int) -> dict[str, Any]:
    found = [
        steps
        for steps in in_order(album)
        if all(word in _searched(steps[0]) for word in words.lower().split())
    ]
    page = max(0, min(page, (len(found) - 1) // PAGE_SIZE))
    listed = [
        {
            "series": steps[0].series,
            "kind": steps[0].kind,
            "title": contents.title(steps[0]),
            "numbers": [media.number for media in steps],
            "steps": [media.step for media in steps],
        }
        for steps in found[page * PAGE_SIZE :][:PAGE_SIZE]
    ]
    return {"page": page, "size": PAGE_SIZE, "found": len(found), "listed": listed}


def _searched(media: Media) -> str:
    return f"{contents.title(media)} {media.kind}s".lower()


def _step(steps: list[Media], number: int) -> Reply:
    """Or the nearest, if that one has been dropped since the page heard of it."""
    if not steps:
        return {"number": number, "step": None, "problem": "This is no longer kept."}, []
    media = min(steps, key=lambda each: abs(each.number - number))
    head: dict[str, Any] = {"number": media.number, "step": media.step}
    try:
        if media.kind == "text":
            return head | {"text": contents.text(media)}, []
        if media.kind == "histogram":
            return head | {"histogram": dataclasses.asdict(contents.histogram(steps, media))}, []
        pictures, total = contents.pictures(media, MOST_STEP_BYTES)
    except contents.UnreadableError as error:
        return head | {"problem": str(error)}, []
    images = [dataclasses.asdict(each) for each in pictures]
    buffers = [image.pop("data") for image in images]
    sized = [image | {"bytes": len(data)} for image, data in zip(images, buffers, strict=True)]
    return head | {"images": sized, "total": total}, buffers
