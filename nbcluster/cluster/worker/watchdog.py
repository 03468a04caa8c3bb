"""Waiting for the faults that make no noise. Each returns only once it has found one.

They count their own rounds and not the clock, so a machine that wakes from sleep finds nothing.
"""

import asyncio
import contextlib

import psutil
from distributed.comm.addressing import parse_host_port

from nbcluster.cluster.worker.trainer_process import TrainerProcess

ROUND_SECONDS = 1
# Of a core. Threads that only poll use less.
_BUSY = 0.05


async def frozen(trainer: TrainerProcess, limit: float) -> None:
    """A long compile can keep a trainer from speaking, but then it is using the processor."""
    quiet, messages, used = 0, trainer.messages, 0.0
    while quiet * ROUND_SECONDS < limit:
        await asyncio.sleep(ROUND_SECONDS)
        is_alive = messages != trainer.messages
        # If it has gone, that is reported by itself.
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(trainer.pid)
            before, used = used, sum(process.cpu_times()[:2])
            is_alive |= used - before > _BUSY * ROUND_SECONDS
            is_alive |= process.status() == psutil.STATUS_DISK_SLEEP
        quiet, messages = 0 if is_alive else quiet + 1, trainer.messages


async def unreachable(peers: list[str], rank: int, limit: float) -> int:
    """Tries its ring neighbours and rank 0 in each round, and the other ranks in turn."""
    near = {0, (rank - 1) % len(peers), (rank + 1) % len(peers)}
    failures, turn = dict[int, int](), rank + 1
    while True:
        turn = (turn + 1) % len(peers)
        others = sorted({*near, turn, *filter(failures.get, failures)} - {rank})
        *answers, _ = await asyncio.gather(
            *(_answers(peers[other]) for other in others), asyncio.sleep(ROUND_SECONDS)
        )
        for other, answered in zip(others, answers, strict=True):
            failures[other] = 0 if answered else failures.get(other, 0) + 1
            if failures[other] * ROUND_SECONDS >= limit:
                return other


async def _answers(peer: str) -> bool:
    try:
        connecting = asyncio.open_connection(*parse_host_port(peer))
        _, writer = await asyncio.wait_for(connecting, ROUND_SECONDS)
    except ConnectionRefusedError:
        # The machine is there, and its trainer is not listening yet.
        return True
    except OSError:
        return False
    writer.transport.abort()
    return True
