"""The trainers that a worker keeps warm, each for the next cell of its gang."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import psutil

from nbcluster import settings
from nbcluster.cluster.worker.failed_cell import FailedCell
from nbcluster.cluster.worker.provisioning import Provision
from nbcluster.cluster.worker.recipe import Recipe
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol.orders import Prepare

# Of the machine's memory. A failed cell that holds more gives way to anyone's run.
LARGE_SHARE = 0.1


class TrainerPool:
    def __init__(
        self, start: Callable[[Recipe], Awaitable[TrainerProcess]], *, has_gpus: bool
    ) -> None:
        self._start = start
        # An idle trainer would hold on to its GPU memory, or to the TPU.
        self._room = 1 if has_gpus else max(1, settings.count("idle-trainers"))
        self._alive: set[TrainerProcess] = set()
        # Least recently used first.
        self._warm: list[TrainerProcess] = []
        self.failed_cells: dict[TrainerProcess, FailedCell] = {}

    async def take(self, order: Prepare, provision: Provision | None) -> TrainerProcess:
        recipe = Recipe.of(order, provision.folders if provision else {})
        for failed in list(self.failed_cells):
            if failed.kernel == order.spec.kernel or _is_large(failed):
                self._drop_frames(failed)
        key = (order.gang, order.placement.local_rank)
        trainer = next((warm for warm in self._warm if (warm.gang, warm.local_rank) == key), None)
        if trainer and not _can_serve(trainer, order, recipe, provision):
            self.retire(trainer)
            trainer = None
        if trainer:
            self._warm.remove(trainer)
        else:
            self._alive.add(trainer := await self._start(recipe))
            trainer.kernel, (trainer.gang, trainer.local_rank) = order.spec.kernel, key
        self._warm.append(trainer)
        recent = list(dict.fromkeys(warm.gang for warm in reversed(self._warm)))[: self._room]
        for stale in [warm for warm in self._warm if warm.gang not in recent]:
            self.retire(stale)
        if recipe.framework != "none":
            trainer.framework = recipe.framework
        return trainer

    def of_kernel(self, kernel: str, gang: str | None) -> list[TrainerProcess]:
        return [warm for warm in self._warm if warm.kernel == kernel and gang in (None, warm.gang)]

    def keep_frames(self, trainer: TrainerProcess, order: Prepare) -> None:
        """For a post mortem. They give way to any run that needs the trainer, or its room."""
        spec, expire = order.spec, partial(self._drop_frames, trainer)
        if trainer not in self._warm:
            return
        self.failed_cells[trainer] = FailedCell(
            spec.id, order.placement.rank, spec.limits.prompt_seconds, trainer.send, expire
        )

    def failed_cell(self, run: str, rank: int) -> FailedCell | None:
        held = self.failed_cells.values()
        return next((cell for cell in held if (cell.run, cell.rank) == (run, rank)), None)

    def retire_after_post_mortem(self, trainer: TrainerProcess) -> None:
        if cell := self.failed_cells.get(trainer):
            cell.is_spent = True
        else:
            self.retire(trainer)

    def retire(self, trainer: TrainerProcess) -> None:
        if cell := self.failed_cells.pop(trainer, None):
            cell.release()
        if trainer in self._warm:
            self._warm.remove(trainer)
        trainer.kill()

    def forget(self, trainer: TrainerProcess) -> None:
        self._alive.discard(trainer)
        self.retire(trainer)

    def close(self) -> "asyncio.Future[list[BaseException | None]]":
        """Kills them at once. Await the result for their end."""
        for trainer in self._alive:
            trainer.kill()
        return asyncio.gather(*(trainer.task for trainer in self._alive), return_exceptions=True)

    def _drop_frames(self, trainer: TrainerProcess) -> None:
        if not self.failed_cells.pop(trainer).release():
            self.retire(trainer)


def _is_large(trainer: TrainerProcess) -> bool:
    with contextlib.suppress(psutil.Error):
        held = psutil.Process(trainer.pid).memory_info().rss
        return bool(held > LARGE_SHARE * psutil.virtual_memory().total)
    return False


def _can_serve(
    trainer: TrainerProcess, order: Prepare, recipe: Recipe, provision: Provision | None
) -> bool:
    if order.fresh and trainer.formed_by:
        return False
    if provision is None and trainer.packages:
        return False
    # Remote values would go with it, so it makes do, as the notebook's own process would have to.
    is_wanted = bool(order.spec.kept and trainer.formed_by)
    if provision:
        # Python cannot load a second version of a package.
        names = trainer.imported | provision.imported if is_wanted else trainer.builds.keys()
        builds = provision.builds
        if any(trainer.builds[name] != builds.get(name) for name in trainer.builds.keys() & names):
            return False
    return is_wanted or trainer.is_as_new(recipe)
