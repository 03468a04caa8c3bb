"""Our calls to a scheduler, over a Dask client. Any thread may make them."""

import asyncio
import contextlib
import errno
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

from distributed import Client

from nbcluster import settings
from nbcluster.client.connect import preflight
from nbcluster.client.dask_client import POLL_SECONDS, in_time, on_its_loop, scheduler_address
from nbcluster.cluster import transfer
from nbcluster.cluster.releases import OldClientNotice, ReleaseGuard
from nbcluster.cluster.scheduler.plugin import RunScheduler, WorkerStatus
from nbcluster.cluster.worker.plugin import TrainerSupervisor
from nbcluster.protocol.blobs import Bytes, Span
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.controls import Control
from nbcluster.protocol.debugging import Examine, Examined, Prompt, Reply
from nbcluster.protocol.errors import DISK_ADVICE, ClusterError
from nbcluster.protocol.events import Event, Scalars
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.orders import WarmUp
from nbcluster.protocol.packages import Archive
from nbcluster.protocol.spec import Blob, Needs, RunSpec
from nbcluster.protocol.summary import RecordHead, RunSummary
from nbcluster.protocol.variables import Variables

T = TypeVar("T")


class SchedulerLostError(ClusterError):
    """The scheduler has stopped answering."""


class RunGoneError(ClusterError):
    """The scheduler answers, but does not know the run."""


class Connection:
    def __init__(
        self, client: Client, *, is_notebook: bool = True, warm_up: WarmUp | None = None
    ) -> None:
        """A terminal only looks. Joining would make every worker start a fork server."""
        self._warm_up, self._is_notebook = warm_up, is_notebook
        self.address = scheduler_address(client)
        # False if the scheduler is this kernel's own, so that nobody else would restart it.
        self.may_come_back = False
        # Makes a new client, unless the user has made this one.
        self.redial: Callable[[], Client] | None = None
        self.reconnections, self._reconnecting = 0, threading.Lock()
        self._greet(client)

    def _greet(self, client: Client) -> None:
        self.client = client
        self.kernel: str = client.id
        preflight.check(client, is_notebook=self._is_notebook)
        try:
            in_time(client, lambda: client.register_plugin(OldClientNotice()))
            in_time(client, lambda: client.register_plugin(RunScheduler()))
        except OSError:
            raise self._lost() from None
        # It waits for every worker, and one that is frozen gets the plugin if it ever wakes.
        with contextlib.suppress(TimeoutError):
            supervisor = ReleaseGuard(TrainerSupervisor())
            in_time(client, lambda: client.register_plugin(supervisor), "stall-timeout")
        if self._is_notebook:
            self.join()

    def reconnect(self) -> bool:
        """Whether a scheduler answers at its address, be it the same or a new one."""
        with self._reconnecting, contextlib.suppress(ClusterError, OSError):
            # For a while, Dask's client tries by itself.
            is_given_up = self.client.status == "closed"
            if self.redial and is_given_up:
                self._greet(self.redial())
            elif self._call("refusals") is None:
                self._greet(self.client)
            else:
                self.join()
            self.reconnections += 1
            return True
        return False

    def join(self) -> None:
        self._call("join", kernel=self.kernel, warm_up=encode(self._warm_up))

    def warm_up(self, order: WarmUp) -> None:
        """It does not wait, since it is only a hint, and comes with any cell."""
        if order != self._warm_up and self.client.status == "running":
            self._warm_up = order
            call = _Rpc(self.client).nbcluster_join(kernel=self.kernel, warm_up=encode(order))
            on_its_loop(self.client, call)

    def leave(self) -> None:
        self._call("leave", kernel=self.kernel)

    def workers(self) -> list[WorkerStatus]:
        return list(decode(self._ask("workers"), list[WorkerStatus]))

    def refusals(self) -> list[str]:
        """Why some of Dask's workers are not among `workers`."""
        return list(self._ask("refusals"))

    def submit(
        self, spec: RunSpec, variables: Variables, checkpoint: Checkpoint | None = None
    ) -> None:
        given = {"spec": spec, "variables": variables, "checkpoint": checkpoint}
        if refusal := self._call("submit", **{key: encode(given[key]) for key in given}):
            raise ClusterError(refusal)

    def lacking(self, needs: Needs) -> list[str]:
        return list(self._ask("lacking", needs=encode(needs)))

    def unarchived(self, contents: list[str]) -> list[str]:
        return list(self._ask("unarchived", contents=contents))

    def wanted(self, run: str, names: list[str]) -> list[str]:
        return list(self._ask("wanted", run=run, names=names))

    def offer(
        self, run: str, contents: dict[str, str], archives: list[Archive], refusals: dict[str, str]
    ) -> None:
        offered = {"contents": contents, "archives": encode(archives), "refusals": refusals}
        self._call("offer", run=run, **offered)

    def control(self, run: str, control: Control) -> None:
        self._call("control", run=run, control=encode(control))

    def prompt(self, run: str, number: int) -> Prompt | None:
        """None if it no longer waits for an answer."""
        found: Prompt | None = decode(self._ask("prompt", run=run, number=number), Prompt | None)
        return found

    def answer(self, run: str, number: int | None, reply: Reply) -> None:
        self._call("answer", run=run, number=number, given=encode(reply))

    def stacks(self, run: str) -> str:
        return str(self._ask("stacks", run=run))

    def examine(self, order: Examine) -> Examined:
        result: Examined = decode(self._ask("examine", order=encode(order)), Examined)
        return result

    def summaries(self) -> list[RunSummary]:
        """Of every run that the scheduler holds, oldest first."""
        return list(decode(self._ask("summaries"), list[RunSummary]))

    def head(self, run: str) -> RecordHead:
        head: RecordHead = decode(_held(self._call("head", run=run)), RecordHead)
        return head

    def events(self, run: str, since: int, *, wait: bool = True) -> tuple[int, list[Event], bool]:
        """A new cursor, the events since the old one, and whether those have been thinned."""
        cursor, added, is_thinned = _held(self._call("events", run=run, since=since, wait=wait))
        return cursor, [decode(event, Event) for event in added], is_thinned

    def curves(self, cursors: dict[str, int]) -> dict[str, tuple[int, list[Scalars]]]:
        """For each run that is still held: a new cursor, and its points since the old one."""
        return {
            run: (cursor, [decode(event, Scalars) for event in added])
            for run, (cursor, added) in self._ask("curves", cursors=cursors).items()
        }

    def checkpoint(self, run: str, *, hold: bool) -> Checkpoint | None:
        """With `hold`, the scheduler keeps its model until the next call."""
        answer = self._ask("checkpoint", run=run, kernel=self.kernel, hold=hold)
        latest: Checkpoint | None = decode(answer, Checkpoint | None)
        return latest

    def can_store(self, folder: str, probe: str) -> bool:
        return bool(self._ask("can_store", folder=folder, probe=probe))

    def next_checkpoint(self, run: str, *, or_latest: bool) -> Checkpoint | None:
        """Of those yet to be stored. The scheduler keeps it until the next call."""
        answer = self._ask("next_checkpoint", run=run, or_latest=or_latest)
        found: Checkpoint | None = decode(answer, Checkpoint | None)
        return found

    def stored(self, run: str, seconds: float) -> tuple[bool, list[str]]:
        """Whether the scheduler's writer has caught up within that time, and its problems."""
        is_done, problems = self._ask("stored", run=run, seconds=seconds)
        return is_done, list(problems)

    def holds(self, blobs: list[Blob]) -> bool:
        """If it does, it goes on holding them as if they had just been sent."""
        missing = self._ask("missing", sender=self.kernel, blobs=encode(blobs))
        return not decode(missing, list[Blob])

    def read(self, spans: list[Span]) -> bytes:
        return bytes(self._ask("read", spans=encode(spans)))

    def claimed(self, run: str) -> None:
        self._call("claimed", run=run)

    def upload(
        self,
        blobs: list[Blob],
        read: Callable[[list[Span]], bytes],
        on_progress: transfer.OnProgress | None,
        purpose: str = "",
    ) -> None:
        """`on_progress` is called in the caller's thread, whose output belongs to the cell. The
        scheduler holds the latest upload of each `purpose`."""
        latest: list[tuple[int, int]] = []

        def note(sent: int, total: int, what: str = "") -> None:
            latest[:] = [(sent, total)]

        def show() -> None:
            if latest and on_progress:
                on_progress(*latest[0])

        sender = f"{self.kernel} {purpose}".strip()
        self._run(transfer.upload(_Rpc(self.client), sender, blobs, read, note), show)

    def download(self, blobs: Iterable[Blob], write: Callable[[list[Span], Bytes], object]) -> None:
        self._run(transfer.download(_Rpc(self.client), blobs, write))

    def _ask(self, handler: str, **arguments: Any) -> Any:
        """Dask's client finds a restarted scheduler by itself, and that answers with None."""
        answer = self._call(handler, **arguments)
        if answer is None:
            raise SchedulerLostError(
                f"The scheduler at {self.address} has restarted. Run `%cluster connect` again."
            )
        return answer

    def _call(self, handler: str, **arguments: Any) -> Any:
        return self._run(getattr(_Rpc(self.client), f"nbcluster_{handler}")(**arguments))

    def _lost(self) -> SchedulerLostError:
        return SchedulerLostError(
            f"The scheduler at {self.address} is not answering. Check that it is still running, "
            "then `%cluster connect` again."
        )

    def _run(self, work: Coroutine[Any, Any, T], tick: Callable[[], None] = lambda: None) -> T:
        lost = self._lost()
        if self.client.status != "running":
            work.close()
            raise lost
        future = on_its_loop(self.client, work)
        try:
            while not wait([future], POLL_SECONDS).done:
                if self.client.status != "running":
                    raise lost
                tick()
            tick()
            return future.result()
        except (_UnreachableError, CancelledError):
            raise lost from None
        finally:
            future.cancel()


def _held(answer: Any) -> Any:
    if answer is None:
        raise RunGoneError(
            "The scheduler no longer holds this run: it has restarted, or the run is older than "
            "its settings nbcluster.runs-kept, runs-kept-size and runs-kept-for allow."
        )
    return answer


class _UnreachableError(Exception):
    pass


class _Rpc:
    """The scheduler's handlers, with a limit on how long each may stay silent."""

    def __init__(self, client: Client) -> None:
        self._scheduler = client.scheduler

    def __getattr__(self, handler: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        async def call(**arguments: Any) -> Any:
            limit = settings.seconds("silence-timeout")
            try:
                return await asyncio.wait_for(getattr(self._scheduler, handler)(**arguments), limit)
            except OSError as error:
                # Dask's own have no number; one with a number was raised by the handler.
                if error.errno is None or isinstance(error, ConnectionError):
                    raise _UnreachableError from error
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise ClusterError(f"The scheduler's disk is full. {DISK_ADVICE}") from None
                if error.errno == errno.ENOENT:
                    raise ClusterError(
                        "The scheduler has dropped these values from its cache, since a notebook "
                        "had fetched them. Run the cell again."
                    ) from None
                raise ClusterError(f"The scheduler could not do it: {error}") from None

        return call
