"""Questions to the nodes of a cluster, all at once and with a time limit.

They must get through to a node with another Python or with no nbcluster. Dask would send a
function as bytecode or as a name to import, so a probe travels as its module's source instead.
"""

import inspect
import json
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client

from nbcluster.client.dask_client import on_its_loop, scheduler_address
from nbcluster.cluster.versions import PACKAGES

K = TypeVar("K")

_CALLER = """
import asyncio, inspect, json

async def nbcluster_doctor(source, name, arguments, dask_worker=None):
    def call():
        module = {}
        exec(compile(source, "<nbcluster probe>", "exec", dont_inherit=True), module)
        probe = module[name]
        extra = {"worker": dask_worker} if "worker" in inspect.signature(probe).parameters else {}
        return probe(*json.loads(arguments), **extra)

    try:
        return json.dumps({"value": await asyncio.to_thread(call)})
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})
"""


class _Caller:
    """Arrives as the coroutine function in `_CALLER`, compiled by the node's own Python."""

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, globals()) or nbcluster_doctor", {"source": _CALLER})


@dataclass(frozen=True)
class Node:
    """With no address, it is this process."""

    role: str
    address: str = ""

    @property
    def is_worker(self) -> bool:
        return self.role == "worker"

    def __str__(self) -> str:
        return f"{self.role} {self.address}".strip()


@dataclass(frozen=True)
class NoAnswer:
    reason: str


class Asker:
    def __init__(self, client: Client | None) -> None:
        """With no client, only this process can be asked."""
        self._client = client

    def nodes(self, seconds: float) -> tuple[Node, list[Node] | NoAnswer]:
        """The scheduler, and its workers."""
        scheduler = Node("scheduler", scheduler_address(self._client))
        workers = answers({scheduler: self._ask_scheduler("ncores")}, seconds)[scheduler]
        if isinstance(workers, NoAnswer):
            return scheduler, workers
        return scheduler, [Node("worker", address) for address in sorted(workers)]

    def versions(self, node: Node) -> Future[Any]:
        if not node.is_worker:
            return self._ask_scheduler("versions", packages=PACKAGES)
        question = {"op": "versions", "packages": PACKAGES}
        return self._ask_scheduler("proxy", msg=question, worker=node.address)

    def run(self, node: Node, probe: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """What goes in and comes out is JSON. A probe's `worker` parameter gets the Dask worker."""
        if not node.address:
            return _in_thread(probe, *arguments)
        source = inspect.getsource(inspect.getmodule(probe))  # type: ignore[arg-type]
        call = (_Caller(), source, probe.__name__, json.dumps(arguments))

        async def ask(client: Client) -> Any:
            if node.is_worker:
                text = (await client.run(*call, workers=[node.address]))[node.address]
            else:
                text = await client.run_on_scheduler(*call)
            answer = json.loads(text)
            return NoAnswer(answer["error"]) if "error" in answer else answer["value"]

        return self._on_loop(ask)

    def _ask_scheduler(self, handler: str, **arguments: Any) -> Future[Any]:
        async def ask(client: Client) -> Any:
            return await getattr(client.scheduler, handler)(**arguments)

        return self._on_loop(ask)

    def _on_loop(self, ask: Callable[[Client], Coroutine[Any, Any, Any]]) -> Future[Any]:
        if self._client is None or self._client.status != "running":
            return _in_thread(NoAnswer, "the connection is closed")
        return on_its_loop(self._client, ask(self._client))


def _in_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Not an executor's thread, for which Python would wait at exit if a probe were stuck."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def answers(questions: Mapping[K, Future[Any]], seconds: float) -> dict[K, Any]:
    """Each question's answer, or `NoAnswer`."""

    def outcome(future: Future[Any]) -> Any:
        if future.cancelled() or not future.done():
            return NoAnswer(f"no answer within {seconds:g} s")
        if error := future.exception():
            return NoAnswer(f"{type(error).__name__}: {error}")
        return future.result()

    try:
        wait(questions.values(), seconds)
        return {key: outcome(future) for key, future in questions.items()}
    finally:
        for future in questions.values():
            future.cancel()
