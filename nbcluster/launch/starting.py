"""What every kind of launch shares: waiting for workers, resizing, and leaving nothing behind."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeVar, overload

from distributed import Client

from nbcluster import settings
from nbcluster.client import dask_client
from nbcluster.client.cluster import Cluster, cluster_handle
from nbcluster.client.connect import preflight
from nbcluster.client.connecting import adopt, connecting
from nbcluster.client.dask_client import PromptClient, in_time
from nbcluster.client.flags import Flag, suggestion
from nbcluster.client.session import Session
from nbcluster.cluster.releases import CLIENT_NAME
from nbcluster.launch.folder import Contact
from nbcluster.launch.launcher import Launcher, UnreachableError, check_size
from nbcluster.launch.node.limits import Limits
from nbcluster.protocol.errors import ClusterError

T = TypeVar("T")
# Called many times a second with the latest word on a wait.
OnProgress = Callable[[str], None]

# Each is `module.Class` in this package. A module imports its library only inside methods.
KINDS = {
    "ssh": "ssh.launcher.Ssh",
    "slurm": "slurm.launcher.Slurm",
    "kubernetes": "kubernetes.launcher.Kubernetes",
    "gke": "gcp.gke.Gke",
    "vertex": "gcp.vertex.Vertex",
}
DRY_RUN = Flag("only print what it would submit", default=False)
LEAVE_SECONDS = 180
_POLL_SECONDS = 0.2
# Others share the queue's controller, so a long wait asks it less and less often.
_FIRST_ASK_SECONDS, _LAST_ASK_SECONDS = 0.5, 15

logger = logging.getLogger(__name__)


@overload
def start(kind: str, *, dry_run: Literal[True], **flags: Any) -> str: ...


@overload
def start(kind: str, **flags: Any) -> Cluster: ...


def start(kind: str, **flags: Any) -> Cluster | str:
    """Launch workers on other machines, and connect once they have all joined.

    Args:
        kind: `"ssh"`, `"slurm"`, `"kubernetes"`, `"gke"` or `"vertex"`.
        **flags: Those of `%cluster start KIND`, as in `workers=4` or `time="2h"`.

    Returns:
        The cluster; closing it stops the workers. With `dry_run=True` nothing is contacted, and
            the result is the text of what would be submitted.

    Raises:
        ClusterError: If a flag is wrong or the workers cannot start. What did start is stopped.
    """
    dry_run = DRY_RUN.clean("dry_run", flags.pop("dry_run", False))
    launcher = prepare(kind, flags)
    return launcher.dry_run() if dry_run else cluster_handle(Launch(launcher).open(print_changes()))


def launcher_of(kind: object) -> type[Launcher]:
    if not (home := KINDS.get(str(kind).strip().lower())):
        raise ClusterError(f"Cannot start {kind!r}. {suggestion(str(kind), KINDS)}")
    module, name = home.rsplit(".", 1)
    found: type[Launcher] = getattr(import_module(f"nbcluster.launch.{module}"), name)
    return found


def prepare(kind: str, flags: dict[str, Any]) -> Launcher:
    settings.check()
    if sys.platform == "win32" and launcher_of(kind) is launcher_of("slurm"):
        raise ClusterError(
            "Starting on slurm needs the notebook on the cluster's login node, and this one is on "
            "Windows. Run Jupyter there, and open it through `ssh -L 8888:localhost:8888 HOST`."
        )
    launcher = launcher_of(kind).from_flags(flags)
    try:
        is_installed = find_spec(launcher.library) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise ClusterError(
            f"Starting on {kind} needs {launcher.library}, which is not installed. Install "
            f'nbcluster with its extra: pip install "nbcluster[{launcher.extra}]"'
        )
    return launcher


def print_changes() -> OnProgress:
    latest = None

    def show(text: str) -> None:
        nonlocal latest
        if text != latest:
            print(latest := text, file=sys.stderr)

    return show


class _Aside:
    """Makes calls one at a time in a thread, where Ctrl-C cannot cut a submission in half.

    An executor would refuse the calls that closing makes while Python exits.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="nbcluster-launch", daemon=True).start()

    def call(self, function: Callable[[], T], *, is_last: bool = False) -> T:
        future: Future[T] = Future()
        self._calls.put((function, future))
        if is_last:
            self._calls.put(None)
        # An endless wait would miss an interrupt that the system gave to another thread.
        while not wait([future], _POLL_SECONDS).done:
            pass
        return future.result()

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


class _NoSchedulerError(ClusterError):
    """The launcher may know why."""


class Launch:
    """A launcher's scheduler and workers, as the `Nodes` of a `Session`."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._aside = _Aside()
        self._client: Client | None = None
        self.session: Session | None = None
        self._is_closed = False

    @property
    def is_up(self) -> bool:
        return not self._is_closed and self._client is not None and self._client.status == "running"

    def open(self, on_progress: OnProgress) -> Session:
        launcher = self.launcher
        logger.info("Launching %d workers with %s", launcher.workers, type(launcher).__name__)
        with self._undone_by(lambda: (self.session or self).close()):
            on_progress("Starting the scheduler")
            self._aside.call(launcher.start)
            self._aside.call(lambda: launcher.scale(launcher.workers))
            contact = self._wait(
                lambda: self._aside.call(launcher.scheduler),
                lambda: "Starting the scheduler",
                on_progress,
            )
            try:
                self._aside.call(lambda: self._connect(contact))
                self._wait_for(launcher.workers, on_progress)
            except _NoSchedulerError:
                # It raises the cause, if the launch was ended from outside.
                self._aside.call(self._waiting_reason)
                raise
            assert self._client
            with connecting:
                self.session = adopt(self._client, self)
            self._wait_for(launcher.workers, on_progress)
            logger.info("The launch is up at %s", contact[0])
            return self.session

    def scale(self, workers: int, on_progress: OnProgress | None = None) -> None:
        check_size(workers)
        on_progress = on_progress or print_changes()
        present = self._present()
        assert self.session
        assert self._client
        busy = {w.run for w in self.session.connection.workers() if w.run}
        if workers < present and busy:
            raise ClusterError(
                f"The cluster cannot shrink while its workers run {', '.join(sorted(busy))}. "
                "Wait for the end, or `%cluster stop` first."
            )
        logger.info("Scaling the launch from %d to %d workers", present, workers)
        resize = self.launcher.scale
        # Workers that came after a failure would be paid for by someone who does not expect them.
        with self._undone_by(lambda: self._aside.call(lambda: resize(min(present, workers)))):
            self._aside.call(lambda: resize(workers))
            if workers < present:
                self._wait_for_fewer(workers, on_progress)
            elif workers > present:
                self._wait_for(workers, on_progress)
                preflight.check(self._client)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            logger.info("Stopping the launch")
            self._aside.call(self._stop, is_last=True)

    def _stop(self) -> None:
        try:
            if self._client:
                dask_client.close(self._client)
        finally:
            self.launcher.close()

    @contextlib.contextmanager
    def _undone_by(self, undo: Callable[[], None]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            logger.info("Cleaning up after %r", error)
            try:
                undo()
            except ClusterError as second:
                if str(second) != str(error):
                    first = str(error) or "Interrupted."
                    raise ClusterError(f"{first}\nCleaning up failed too. {second}") from error
            raise

    def _connect(self, contact: Contact) -> None:
        address, security = contact
        timeout = settings.seconds("connect-timeout")
        try:
            self._client = client = PromptClient(  # type: ignore[no-untyped-call]
                address, security=security, timeout=timeout, set_as_default=False, name=CLIENT_NAME
            )
        except OSError as error:
            raise _NoSchedulerError(
                f"The scheduler started at {address}, but did not answer within {timeout:g} s "
                f"({str(error.__cause__ or error) or 'it is silent'}). This machine must reach "
                "that port directly: open it, or run the notebook in that network."
            ) from None
        try:
            limits = Limits(self.launcher.time, self.launcher.idle)
            in_time(client, lambda: client.register_plugin(limits))
        except OSError as error:
            raise _NoSchedulerError(f"The scheduler at {address} has stopped ({error}).") from None
        except Exception:
            # The likely cause is another version there, which this puts into words.
            preflight.check(self._client)
            raise

    def _present(self) -> int:
        """Once connected, a worker counts only when it can take a run."""
        if self._client and self.is_up:
            with contextlib.suppress(OSError):
                if self.session:
                    return len(self.session.connection.workers())
                return len(in_time(self._client, self._client.nthreads))
        raise _NoSchedulerError(
            "The scheduler has stopped, perhaps at the cluster's --time limit. Start a new cluster."
        )

    def _wait_for(self, workers: int, on_progress: OnProgress) -> None:
        present = 0

        def arrived() -> bool | None:
            nonlocal present
            if (present := self._present()) >= workers:
                return True
            if self.session and (refusals := self.session.connection.refusals()):
                raise ClusterError("\n".join(refusals[: preflight.MOST_NAMED]))
            return None

        self._wait(arrived, lambda: f"Waiting for workers: {present} of {workers}", on_progress)

    def _wait_for_fewer(self, workers: int, on_progress: OnProgress) -> None:
        deadline = time.monotonic() + LEAVE_SECONDS
        while (present := self._present()) > workers:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster still has {present} workers. Any that this notebook did not "
                    "start must be stopped where they run."
                )
            on_progress(f"Stopping workers: {present - workers} to go")
            time.sleep(_POLL_SECONDS)

    def _waiting_reason(self) -> str | None:
        try:
            return self.launcher.waiting_reason()
        except UnreachableError as error:
            return str(error)

    def _wait(
        self, poll: Callable[[], T | None], describe: Callable[[], str], on_progress: OnProgress
    ) -> T:
        began = ask_at = time.monotonic()
        reason = None
        while (found := poll()) is None:
            if (now := time.monotonic()) >= ask_at:
                before, reason = reason, self._aside.call(self._waiting_reason)
                if reason and reason != before:
                    logger.info("%s: %s", describe(), reason)
                ask_at = now + min(_FIRST_ASK_SECONDS + (now - began) / 20, _LAST_ASK_SECONDS)
            on_progress(f"{describe()} ({reason})" if reason else describe())
            time.sleep(_POLL_SECONDS)
        return found
