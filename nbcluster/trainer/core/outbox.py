"""Collecting a rank's events, and sending them in batches from a thread."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal

from nbcluster.protocol.events import Event, Notice, Output, Scalars
from nbcluster.protocol.media import Media, series_of
from nbcluster.protocol.orders import Emitted, Execute
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.trainer.core import pacing
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.media import MediaQueue, kind_of

FLUSH_SECONDS = 0.2


class Outbox:
    """Every rank sends its printed text and status. All else comes from rank 0 alone."""

    def __init__(self, channel: Channel, order: Execute) -> None:
        self.rank, self.ranks = order.rank, len(order.peers)
        self._pace = pacing.shared(FLUSH_SECONDS, self.ranks)
        self._channel = channel
        self._run = order.spec.id
        self._room = float(order.spec.limits.output_characters)
        # Reentrant, since a finalizer can print at any point.
        self._lock = threading.RLock()
        self._events: list[Event] = []
        self._stream: Literal["stdout", "stderr"] = "stdout"
        self._text: list[str] = []
        self._points: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
        self._folders: dict[str, str] = {}
        self._media = MediaQueue()
        self._before: dict[str, int] = {}
        # Of each series: the points made so far, and those that earlier gangs have sent.
        self.counts: Counter[str] = Counter()
        self._sent = order.resumption.points if order.resumption else {}
        self._noticed: set[str] = set()
        self._flushing = threading.RLock()
        # Called before each batch, to add what has to be fetched.
        self.pollers: list[Callable[[], None]] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._pump, name="outbox", daemon=True)
        self._thread.start()

    def write(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        with self._lock:
            if stream != self._stream:
                self._end_text()
            self._stream = stream
            self._text.append(text)

    def add(self, event: Event, *, from_any_rank: bool = False) -> None:
        if from_any_rank or self.rank == 0:
            with self._lock:
                self._end_text()
                self._events.append(event)

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self.add(Notice(text))

    def scalar(self, folder: str, tag: str, step: int, value: float) -> None:
        if self.rank == 0:
            key = f"{folder}/{tag}" if folder else tag
            with self._lock:
                self.counts[key] += 1
                if self.counts[key] > self._sent.get(key, 0):
                    self._folders[key] = folder
                    self._before.setdefault(key, self.counts[key] - 1)
                    self._points[key].append((step, value, time.time()))

    def media(self, folder: str, step: int, value: Any) -> None:
        """Takes any `Summary.Value`, and sends it if it is an image, a histogram or text."""
        if self.rank == 0 and (kind := kind_of(value)):
            key = series_of(kind, folder, value.tag)
            with self._lock:
                self.counts[key] += 1
                if (number := self.counts[key]) > self._sent.get(key, 0):
                    data = value.SerializeToString()
                    self._media.add(Media(kind, folder, value.tag, number, step, time.time(), data))

    def flush(self, *, is_paced: bool = False) -> None:
        with self._flushing:
            self._send_batch(is_paced)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.flush()

    def _end_text(self) -> None:
        pieces, self._text = self._text, []
        text = drop_overwritten("".join(pieces)).encode(errors="replace").decode()
        if not text or self._room == -math.inf:
            return
        if len(text) > self._room:
            text = text[: int(self._room)]
            text += "\n[The rest is dropped: it is over the setting nbcluster.output.keep.]\n"
            self._room = -math.inf
        self._room -= len(text)
        held = self._events[-1] if self._events else None
        if isinstance(held, Output) and held.stream == self._stream:
            text = held.text + text
            self._events.pop()
        self._events.append(Output(self.rank, self._stream, text))

    def _pump(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self.flush(is_paced=True)

    def _must_wait(self) -> bool:
        """In a large gang, text that keeps coming from the other ranks goes in larger batches."""
        is_only_text = all(isinstance(event, Output) for event in self._events)
        return bool(self.rank and self._events and is_only_text and not self._pace.take())

    def _send_batch(self, is_paced: bool) -> None:
        for poll in list(self.pollers):
            poll()
        with self._lock:
            self._end_text()
            if is_paced and self._must_wait():
                return
            events, self._events = self._events, []
            events[:0] = self._media.take(is_paced=is_paced)
            if self._points:
                folders = {key: self._folders[key] for key in self._points}
                # First, so that whoever sees an epoch end already has its scalars.
                events.insert(0, Scalars(dict(self._points), folders, self._before))
                self._points.clear()
                self._before = {}
        if events:
            self._channel.send(Emitted(self._run, events))
