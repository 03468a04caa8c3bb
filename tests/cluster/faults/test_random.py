"""Seeded faults at random moments. `make soak` runs the same at length."""

import contextlib
import glob
import os
import random
import signal
import time

import dask.config
import psutil
import pytest

from tests.cluster.faults.cells import assert_same, gangs, result, said
from tests.support import PATIENCE, trainers_of, wait_until

CELL = """
model = keras.Sequential([
    keras.Input((4,)), keras.layers.Dense(16, "tanh"), keras.layers.Dropout(0.1),
    keras.layers.BatchNormalization(), keras.layers.Dense(1),
])
model.compile(keras.optimizers.Adam(0.001), "mse")
class Leash(keras.callbacks.Callback):
    '''Keeps the run from ending before the test has used all of its faults.'''
    def on_epoch_begin(self, epoch, logs):
        gate(f"epoch-{{epoch}}")
history = model.fit(
    x, y, batch_size=8, epochs={}, validation_split=0.25, verbose=0, callbacks=[Leash()]
).history
del Leash
"""
EPOCHS_PER_FAULT, STEPS = 4, 9
SETTINGS = {"nbcluster.stall-timeout": "5s", "nbcluster.checkpoint.interval": "0.1s"}


def kill_trainer(bed, run, host, trainer):
    trainer.kill()


def freeze_trainer(bed, run, host, trainer):
    trainer.suspend()


def kill_machine(bed, run, host, trainer):
    bed.kill(host)
    bed.add_worker(host)


def preempt_machine(bed, run, host, trainer):
    bed.workers[host].terminate()
    bed.workers[host].wait(PATIENCE)
    bed.add_worker(host)


def freeze_machine(bed, run, host, trainer):
    bed.signal(host, signal.SIGSTOP)
    wait_until(lambda: run.state == "recovering")
    bed.signal(host, signal.SIGCONT)


def unplug_machine(bed, run, host, trainer):
    bed.network.plug(host, False)
    wait_until(lambda: run.state == "recovering")
    bed.network.plug(host, True)


FAULTS = [
    kill_trainer,
    freeze_trainer,
    kill_machine,
    preempt_machine,
    freeze_machine,
    unplug_machine,
]


def strike(bed, run, fault, rank, step):
    wait_until(lambda: len(run.scalars.get("train/batch_loss", [])) >= step)
    wait_until(lambda: run.state == "running" and run.logs(rank).count("trainer") > 0)
    formed = len(gangs(run))
    fault(bed, run, *bed.trainer_of(run, rank))
    wait_until(lambda: len(gangs(run)) > formed)


def endure(bed, hosts, count, seed):
    chance, source = random.Random(seed), CELL.format(EPOCHS_PER_FAULT * count + 1)
    result(expected := hosts.start(source), count * PATIENCE)
    gates = [f"epoch-{EPOCHS_PER_FAULT * (number + 1)}" for number in range(count)]
    with dask.config.set(SETTINGS):
        run = hosts.start(source, *gates, max_restarts=2 * count)
    for number, gate in enumerate(gates):
        step = int(STEPS * (EPOCHS_PER_FAULT * number + chance.uniform(1, EPOCHS_PER_FAULT)))
        strike(bed, run, chance.choice(FAULTS), chance.randrange(2), step)
        hosts.open(gate)
    assert_same(run, expected, "history")
    assert sum("The run goes on" in text for text in said(run)) >= count


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_a_few_random_faults(bed, hosts):
    endure(bed, hosts, count=3, seed=1)


def megabytes(process):
    return process.memory_info().rss // 2**20


def count_paths(bed, pattern):
    # Path's own would raise at a folder that is deleted meanwhile.
    return len(glob.glob(f"{bed.folder}/**/{pattern}", recursive=True))  # noqa: PTH207


def footprint(bed):
    nodes = [psutil.Process(process.pid) for process in (bed.scheduler, *bed.workers.values())]
    servers = [child for node in nodes for child in node.children()]
    trainers = [trainer for node in nodes for trainer in trainers_of(node)]
    processes = [psutil.Process(), *nodes, *servers, *trainers]
    return {
        "trainers": len(trainers),
        "fork servers": len(servers),
        "MB in a fork server": max(map(megabytes, servers), default=0),
        "descriptors": max(process.num_fds() for process in processes),
        "threads": max(process.num_threads() for process in processes),
        "leftovers": count_paths(bed, "checkpoint-*") + count_paths(bed, "partial/*"),
        "trainer folders": count_paths(bed, "trainer-*"),
        "MB in a trainer": max(map(megabytes, trainers), default=0),
        "MB in Dask": sum(map(megabytes, nodes)),
        "MB here": megabytes(psutil.Process()),
    }


def settled_footprint(bed):
    """None while a trainer is ending."""
    with contextlib.suppress(psutil.NoSuchProcess):
        found = footprint(bed)
        return found if found["trainer folders"] == found["trainers"] else None
    return None


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_soak(bed, hosts):
    began = time.monotonic()
    endure(bed, hosts, count=int(os.environ.get("SOAK_FAULTS", 50)), seed=2)
    print(f"\nThe faults took {time.monotonic() - began:.0f} s.")

    results, samples = set(), []
    for _ in range(200):
        weights = result(hosts.start(CELL.format(1)))["model"].get_weights()
        bed.cluster._session.runs.clear()
        results.add(b"".join(array.tobytes() for array in weights))
        with contextlib.suppress(psutil.NoSuchProcess):
            samples.append(footprint(bed))
    assert len(results) == 1

    # A trainer grows until it is replaced after 100 cells, so each half holds one whole life.
    first, second = (
        {name: max(sample[name] for sample in half) for name in samples[0]}
        for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :])
    )
    print(f"The most in the first 100 cells: {first}\nIn the second 100: {second}")
    for name in first.keys() - {"leftovers", "trainer folders", "trainers"}:
        assert second[name] <= 1.1 * first[name], name
    after = wait_until(lambda: settled_footprint(bed))
    family = psutil.Process().children(recursive=True)
    strays = [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(bed.folder) in " ".join(process.info["cmdline"] or []) and process not in family
    ]
    assert strays == []
    assert after["trainers"] <= 4
    assert after["leftovers"] == 0
