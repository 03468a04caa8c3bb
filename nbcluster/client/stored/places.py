"""Where a run is stored, and whether the scheduler can write there."""

import contextlib
from pathlib import Path

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Storage
from nbcluster.store.folder import Folder, LocalFolder, draft_name, folder_at
from nbcluster.store.record import own_folder


class Places:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # By the scheduler's life and the folder.
        self._shared: dict[tuple[int, str], bool] = {}

    def new(
        self, run: str, logdir: Path | str, *, at_once: bool, is_trial: bool = False
    ) -> Storage | None:
        if not settings.switch("store.runs"):
            return None
        try:
            folder = folder_at(logdir).at(own_folder(run))
        except OSError as error:
            raise ClusterError(f"--logdir {logdir} cannot be used: {error}") from None
        return self.existing(run, folder, at_once=at_once, is_trial=is_trial)

    def existing(
        self, run: str, folder: Folder, *, at_once: bool = True, is_trial: bool = False
    ) -> Storage:
        # A sweep has many, and so keeps only the latest and the best of each.
        keep = 0 if is_trial else settings.size("store.keep")
        return Storage(run, folder.place, keep, self._is_shared(folder), at_once)

    def _is_shared(self, folder: Folder) -> bool:
        if isinstance(folder, LocalFolder):
            # It makes no folder, since the run may have nothing to store.
            there = folder_at(next((p for p in folder.path.parents if p.is_dir()), folder.path))
        else:
            there = folder_at(folder.place.rpartition("/")[0])
        if (key := (self._connection.reconnections, there.place)) not in self._shared:
            self._shared[key] = self._probe(there)
        return self._shared[key]

    def _probe(self, folder: Folder) -> bool:
        probe = draft_name()
        try:
            folder.write(probe, [b"nbcluster"])
        except OSError as error:
            if isinstance(folder, LocalFolder):
                # The run says so, if it has anything to store.
                return False
            raise ClusterError(f"--logdir {folder.place} cannot be written: {error}") from None
        try:
            return self._connection.can_store(folder.place, probe)
        finally:
            with contextlib.suppress(OSError):
                folder.remove(probe)
