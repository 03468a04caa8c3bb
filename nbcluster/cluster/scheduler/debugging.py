"""The handlers with which a notebook answers prompts, sees stacks and opens a failed cell."""

import asyncio
import time
from collections.abc import Callable, Mapping

from distributed import Scheduler

from nbcluster import settings
from nbcluster.cluster.scheduler import stacks
from nbcluster.cluster.scheduler.instructions import Instruction
from nbcluster.cluster.scheduler.records import Record
from nbcluster.protocol.debugging import Examine, Examined, Reply
from nbcluster.protocol.message import decode, encode

_POLL_SECONDS = 0.02


class DebuggingHandlers:
    def __init__(
        self,
        scheduler: Scheduler,
        records: Mapping[str, Record],
        do: Callable[[list[Instruction]], None],
    ) -> None:
        self._scheduler, self._records, self._do = scheduler, records, do

    def prompt(self, run: str, number: int) -> bytes:
        """None if it no longer waits for an answer."""
        record = self._records.get(run)
        return encode(record.run.prompts.prompt(number) if record else None)

    def answer(self, run: str, number: int | None, given: bytes) -> None:
        if (record := self._records.get(run)) and not record.end:
            now, live = time.monotonic(), record.run
            self._do(
                live.prompts.answer(number, decode(given, Reply), now) + live.settle_prompts(now)
            )

    async def stacks(self, run: str) -> str:
        """Empty if the run has no gang."""
        record = self._records.get(run)
        if not record or record.end or not (attempt := record.run.attempt):
            return ""
        self._do(attempt.locate())
        for _ in range(int(stacks.LOCATE_SECONDS / _POLL_SECONDS)):
            if attempt.is_located:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return stacks.describe(attempt)

    async def examine(self, order: bytes) -> bytes:
        asked: Examine = decode(order, Examine)
        record = self._records.get(asked.run)
        attempt = record.run.attempt if record else None
        reports = attempt.finished.items() if attempt else ()
        ranks = sorted(rank for rank, report in reports if report.keeps_frames)
        problem = "the cell raised no exception in its own code"
        if record is None:
            problem = "the scheduler no longer holds the run"
        elif attempt and asked.rank in ranks:
            worker = attempt.placements[asked.rank].worker
            problem = f"its worker, {worker}, does not answer"
            if worker in self._scheduler.workers:
                try:
                    asking = self._scheduler.rpc(worker).nbcluster_examine(order=order)
                    return bytes(await asyncio.wait_for(asking, settings.seconds("stall-timeout")))
                except OSError:
                    pass
        elif ranks:
            problem = f"it raised no exception of its own. Try `--rank {ranks[0]}`"
        return encode(Examined(asked.run, problem=problem))
