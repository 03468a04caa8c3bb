"""Which trainer a run gets, and how many a worker keeps. No processes."""

import asyncio
from types import SimpleNamespace

import dask.config
import pytest

from nbcluster.cluster.worker.trainer_pool import TrainerPool
from nbcluster.protocol.variables import Variables


class Trainer:
    def __init__(self, framework):
        self.framework, self.is_alive = framework, True
        self.kernel = self.gang = self.local_rank = self.formed_by = None
        self.packages = {}

    def is_as_new(self, recipe):
        return True

    def kill(self):
        self.is_alive = False


class Worker:
    def __init__(self, has_gpus=False):
        self.started = []
        with dask.config.set({"nbcluster.idle-trainers": 3}):
            self.pool = TrainerPool(self.spawn, has_gpus=has_gpus)

    async def spawn(self, recipe):
        self.started.append(Trainer(recipe.framework))
        return self.started[-1]

    def run(self, kernel):
        spec = SimpleNamespace(kernel=kernel, framework="tensorflow", kept=[])
        placement = SimpleNamespace(local_rank=0)
        order = SimpleNamespace(
            spec=spec, gang=kernel, placement=placement, fresh=False, variables=Variables()
        )
        return asyncio.run(self.pool.take(order, None))


def test_a_notebook_gets_its_own_trainer_again_and_never_another_s():
    worker = Worker()
    anas, bos = worker.run("ana"), worker.run("bo")
    assert anas is not bos
    assert (worker.run("ana"), worker.run("bo")) == (anas, bos)


@pytest.mark.parametrize(("has_gpus", "kept"), [(False, ["7", "8", "9"]), (True, ["9"])])
def test_only_the_latest_trainers_are_kept(has_gpus, kept):
    worker = Worker(has_gpus)
    for kernel in "0123456789":
        worker.run(kernel)
    assert [trainer.kernel for trainer in worker.started if trainer.is_alive] == kept
