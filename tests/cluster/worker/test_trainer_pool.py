"""Which trainer a run gets, and how many a worker keeps. No processes."""

import asyncio
from types import SimpleNamespace

import dask.config
import pytest

from nbcluster.cluster.worker.trainer_pool import TrainerPool


class Trainer:
    def __init__(self, framework):
        self.framework, self.is_alive = framework, True
        self.kernel = self.gang = self.local_rank = self.formed_by = None

    def kill(self):
        self.is_alive = False


class Worker:
    def __init__(self, has_gpus=False):
        self.started = []
        with dask.config.set({"nbcluster.idle-trainers": 3}):
            self.pool = TrainerPool(self.spawn, has_gpus=has_gpus)
        self.pool.wake()

    def spawn(self, framework):
        self.started.append(Trainer(framework))
        return self.started[-1]

    def run(self, kernel):
        async def cell():
            spec = SimpleNamespace(kernel=kernel, framework="tensorflow")
            placement = SimpleNamespace(local_rank=0)
            trainer = self.pool.take(
                SimpleNamespace(spec=spec, gang=kernel, placement=placement, fresh=False)
            )
            self.pool.keep_a_spare()
            return trainer

        return asyncio.run(cell())


def test_a_notebook_gets_its_own_trainer_again_and_never_another_s():
    worker = Worker()
    anas, bos = worker.run("ana"), worker.run("bo")
    assert anas is not bos
    assert (worker.run("ana"), worker.run("bo")) == (anas, bos)


def test_once_notebooks_take_turns_each_finds_a_spare_already_started():
    worker = Worker()
    worker.run("ana")
    assert len(worker.started) == 1
    worker.run("bo")
    for kernel in ("cy", "dan", "eve"):
        spare = worker.started[-1]
        assert spare.kernel is None
        assert worker.run(kernel) is spare


@pytest.mark.parametrize(("has_gpus", "kept"), [(False, ["7", "8", "9"]), (True, ["9"])])
def test_only_the_latest_trainers_and_a_spare_are_kept(has_gpus, kept):
    worker = Worker(has_gpus)
    for kernel in "0123456789":
        worker.run(kernel)
    assert [trainer.kernel for trainer in worker.started if trainer.is_alive] == [*kept, None]
