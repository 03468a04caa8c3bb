"""Whether a thread may still write in the notebook's folder for a run or a sweep."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nbcluster.protocol.errors import ClusterError


class Permit:
    """Once `withdraw` has returned, the results have either all arrived or never will."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_spent = False
        self.is_withdrawn = False

    @contextmanager
    def held(self, *, is_last: bool = False) -> Iterator[None]:
        """Around work on the disk, never on the network: `withdraw` waits for it."""
        with self._lock:
            if self.is_withdrawn:
                raise ClusterError("The run was killed.")
            self._is_spent |= is_last
            yield

    def withdraw(self) -> None:
        with self._lock:
            self.is_withdrawn = not self._is_spent
