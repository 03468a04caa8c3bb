"""Keeping a run's event files in step with it, whatever becomes of their folder."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nbcluster.client.run.album import Album
from nbcluster.client.run.eventfiles import EventFiles
from nbcluster.protocol.events import Ended, Event, Scalars, State, StateChanged
from nbcluster.protocol.media import Media


class TensorBoardLog:
    def __init__(
        self,
        logdir: Path,
        run: str,
        history: Sequence[Event] | None,
        counts: Mapping[str, int],
        album: Album,
        say: Callable[[str], None],
    ) -> None:
        """With a `history`, it writes nothing until the run has reached its checkpoint.

        The album then gets the media that earlier files hold, up to that checkpoint's `counts`.
        """
        self._counts, self._album = counts, album
        self._logdir, self._history, self._say = logdir, history, say
        self._files: EventFiles | None = EventFiles(logdir, run)
        self._waiting: list[Scalars | Media | Ended] = []

    def take(self, event: Event) -> None:
        if self._files is None:
            return
        if isinstance(event, Scalars | Media | Ended):
            self._waiting.append(event)
        try:
            if self._history is not None and event == StateChanged(State.RUNNING):
                curves = [event for event in self._history if isinstance(event, Scalars)]
                self._files.go_back_to(curves, self._counts)
                self._album.begin_with(self._files.media())
                self._history = None
            if self._history is None and self._waiting:
                self._write(self._files)
        except OSError as error:
            self.close()
            advice = "Training goes on; --logdir chooses another folder."
            self._say(f"The event files cannot be written: {error}. {advice}")

    def close(self) -> None:
        files, self._files = self._files, None
        with contextlib.suppress(OSError):
            if files:
                files.close()

    def _write(self, files: EventFiles) -> None:
        if files.restore():
            text = f"The log folder {self._logdir} was deleted while the run was using it."
            self._say(f"{text} This run's curves have been written again.")
        while self._waiting:
            files.write(self._waiting.pop(0))
