"""The notebook's copy of the model in a run's latest checkpoint, which outlasts the cluster."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.checkpoint import USABLE_FORMATS, Checkpoint, Position
from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.standalone import open_alone

# It rests this many times as long as a copy took, so as to leave a slow link mostly free.
_REST = 10


class CheckpointMirror:
    def __init__(self, connection: Connection, run: str) -> None:
        self._connection, self._run = connection, run
        self._lock = threading.Lock()
        self._is_stale, self._is_closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._held: Checkpoint | None = None
        self._has_any = False
        # Whether the last `refresh` reached the scheduler's latest.
        self.is_current = False

    @property
    def position(self) -> Position | None:
        return self._held.position if self._held else None

    def note_new(self, *, is_stored: bool) -> None:
        """A stored one outlasts the cluster anyway, and is copied only if the run fails."""
        self._is_stale.set()
        self._has_any = True
        if self._thread is None and not is_stored:
            self._thread = threading.Thread(target=self._follow, name="nbcluster", daemon=True)
            self._thread.start()

    def close(self, *, keep: bool) -> None:
        """The run has ended. One that succeeded has handed back something better."""
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        self._is_stale.set()
        if keep and self._has_any:
            self.refresh()
        elif not keep:
            self.drop()

    def drop(self) -> None:
        with self._lock:
            if self._folder:
                self._folder.cleanup()
            self._folder = self._held = None

    def refresh(self) -> None:
        """If the newest cannot be had, the one that is here stays."""
        with self._lock, contextlib.suppress(ClusterError, OSError):
            self.is_current = False
            try:
                self._copy(self._connection.checkpoint(self._run, hold=True))
            finally:
                self._connection.checkpoint(self._run, hold=False)

    def open(self, namespace: Mapping[str, Any]) -> Any:
        with self._lock:
            assert self._held
            assert self._held.model
            return open_alone(self._held.model, self._store().open, namespace)

    def _copy(self, latest: Checkpoint | None) -> None:
        if not latest or not latest.model or latest.format not in USABLE_FORMATS:
            return
        store, blobs = self._store(), latest.model.blobs
        self._connection.download(store.missing(blobs), partial(store.write, "scheduler"))
        self._held, self.is_current = latest, True
        store.trim(0, blobs)

    def _store(self) -> BlobStore:
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="nbcluster-", dir=settings.scratch_folder(), ignore_cleanup_errors=True
        )
        return BlobStore(Path(self._folder.name))

    def _follow(self) -> None:
        while self._is_stale.wait() and not self._is_closed.is_set():
            self._is_stale.clear()
            began = time.monotonic()
            self.refresh()
            if self._is_closed.wait(_REST * (time.monotonic() - began)):
                return
