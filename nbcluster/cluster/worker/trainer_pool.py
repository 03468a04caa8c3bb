"""A worker's trainers: those that belong to a gang, and a spare."""

import asyncio
from collections.abc import Callable

from nbcluster import settings
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol.orders import Prepare
from nbcluster.protocol.spec import Framework

# The next cell of a Run All, or the first steps of this one, should have the cores.
SPARE_DELAY_SECONDS = 10


class TrainerPool:
    def __init__(self, spawn: Callable[[Framework], TrainerProcess], *, has_gpus: bool) -> None:
        self._spawn = spawn
        # An idle trainer would hold on to its GPU memory.
        self._room = 1 if has_gpus else max(1, settings.count("idle-trainers"))
        self._alive: set[TrainerProcess] = set()
        # Least recently used first.
        self._warm: list[TrainerProcess] = []
        # Importing a framework takes seconds, so one trainer does it ahead of need.
        self._spare: TrainerProcess | None = None
        self._framework: Framework = "tensorflow"
        self._timer: asyncio.TimerHandle | None = None
        self._resting = True
        self._last_kernel: str | None = None
        self._is_taking_turns = False

    def take(self, order: Prepare) -> TrainerProcess:
        if self._timer:
            # This trainer should have the cores while it starts.
            self._timer.cancel()
        kernel = order.spec.kernel
        self._is_taking_turns = self._last_kernel not in (None, kernel)
        self._last_kernel = kernel
        key = (order.gang, order.placement.local_rank)
        trainer = next((warm for warm in self._warm if (warm.gang, warm.local_rank) == key), None)
        if trainer and order.fresh and trainer.formed_by:
            self.retire(trainer)
            trainer = None
        if trainer:
            self._warm.remove(trainer)
        else:
            trainer = self._new(order.spec.framework)
            trainer.kernel, (trainer.gang, trainer.local_rank) = kernel, key
        self._warm.append(trainer)
        recent = list(dict.fromkeys(warm.gang for warm in reversed(self._warm)))[: self._room]
        for stale in [warm for warm in self._warm if warm.gang not in recent]:
            self.retire(stale)
        return trainer

    def of_kernel(self, kernel: str, gang: str | None) -> list[TrainerProcess]:
        return [warm for warm in self._warm if warm.kernel == kernel and gang in (None, warm.gang)]

    def retire(self, trainer: TrainerProcess) -> None:
        if trainer in self._warm:
            self._warm.remove(trainer)
        if trainer is self._spare:
            self._spare = None
        trainer.kill()

    def forget(self, trainer: TrainerProcess) -> None:
        self._alive.discard(trainer)
        self.retire(trainer)

    def wake(self) -> None:
        self._resting = False
        self._start_spare()

    def keep_a_spare(self, *, at_once: bool = False) -> None:
        """Where notebooks take turns, the next run is likely to need one."""
        if self._timer:
            self._timer.cancel()
        if at_once or self._is_taking_turns:
            self._start_spare()
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(SPARE_DELAY_SECONDS, self._start_spare)

    def rest(self) -> None:
        self._resting = True
        if self._spare:
            self.retire(self._spare)

    async def close(self) -> None:
        self._resting = True
        for trainer in self._alive:
            trainer.kill()
        await asyncio.gather(*(trainer.task for trainer in self._alive), return_exceptions=True)

    def _new(self, framework: Framework) -> TrainerProcess:
        self._framework = framework
        if self._spare and self._spare.framework != framework:
            self.retire(self._spare)
        spare, self._spare = self._spare, None
        return spare or self._start()

    def _start_spare(self) -> None:
        if self._spare is None and not self._resting:
            self._spare = self._start()

    def _start(self) -> TrainerProcess:
        self._alive.add(trainer := self._spawn(self._framework))
        return trainer
