"""Losing the scheduler, the disk's room, or the power to everything at once."""

import contextlib
import os
import random
import subprocess
import sys

import dask.config
import psutil
import pytest

import nbcluster
from nbcluster.client.stored import finding
from tests.cluster.faults.cells import PRELUDE, Trials, assert_same, gated, result, said, saved_at
from tests.cluster.faults.disk import Disk
from tests.support import PATIENCE, is_gone, wait_until
from tests.support.served import Served


@pytest.mark.faults
def test_a_restarted_scheduler_gets_its_run_back(folder, tmp_path, every_epoch, undisturbed):
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set({"nbcluster.recovery.scheduler": PATIENCE}))
        served = Served(stack, tmp_path)
        scheduler, workers = served.serve(), [served.join(), served.join()]
        for worker in workers:
            worker.says("Joined")
        cluster = stack.enter_context(nbcluster.connect(served.file, workers=2))
        hosts = Trials(cluster, tmp_path / "faults")
        run = hosts.start(gated(), "step-2", name="long")
        wait_until(lambda: saved_at(run) == (2, 0) and hosts.is_at("step-2"))
        wait_until(lambda: len(run.scalars["train/batch_loss"]) == 13)
        assert nbcluster.load("long").epoch == 2
        scheduler.process.kill()
        assert run.wait("recovering", timeout=PATIENCE) == "recovering"
        wait_until(lambda: cluster.client.status == "closed")
        for worker in workers:
            worker.says("Lost the scheduler")
        hosts.open("step-2")
        served.serve()

        assert_same(run, undisturbed, "history")
        assert "restarted. long goes on from its checkpoint after epoch 2" in "".join(said(run))
        assert nbcluster.load("long").scalars == undisturbed.scalars
        assert result(cluster.submit("answer = 42", workers=1))["answer"] == 42


@pytest.mark.faults
def test_a_full_disk_neither_ends_the_run_nor_loses_a_checkpoint(hosts, every_epoch, undisturbed):
    (disk := hosts.folder.with_name("small")).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2M", "disk", disk], check=True)
    try:
        run = hosts.start(gated(), "epoch-2", "epoch-4", logdir=disk / "logs")
        wait_until(lambda: saved_at(run) == (2, 0) and nbcluster.load(disk / "logs").epoch == 2)
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(2**22))
        hosts.open("epoch-2")
        wait_until(lambda: saved_at(run) == (4, 0) and "its disk is full" in "".join(said(run)))
        assert nbcluster.load(disk / "logs").checkpoint().optimizer.iterations.numpy() == 12
        (disk / "filler").unlink()
        hosts.open("epoch-4")
        assert_same(run, undisturbed, "history")
        assert nbcluster.load(disk / "logs").scalars == undisturbed.scalars
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


NOTEBOOK = """
import sys, dask.config, nbcluster
dask.config.set({"nbcluster.checkpoint.share": 1, "nbcluster.store.keep": "100 kB"})
cell, logdir, resume = sys.argv[1:]
with nbcluster.connect(workers=2) as cluster:
    cluster.submit(cell, {"faults": "."}, logdir=logdir, seed=7, resume=bool(resume)).wait()
"""
CELL = "history = model.fit(x, y, batch_size=16, epochs={}, verbose=0).history"
EPOCHS_PER_CUT = 12


def stored_in(logdir):
    found = finding.in_folder(logdir)
    return found[0] if found else None


def last_saved(logdir):
    stored = stored_in(logdir)
    return (
        stored.record.checkpoints[-1].moment.epochs if stored and stored.record.checkpoints else 0
    )


def assert_whole(stored):
    for entry in stored.record.checkpoints:
        with stored.copy_of(stored.checkpoint(entry).blobs, None):
            for name, blob in entry.weights.items():
                assert len(stored.folder.read(f"weights/{name}")) == blob.size


def cut_power(trials, tmp_path, count, seed):
    """To the disk, the notebook and its cluster at once, while checkpoints are written."""
    chance, seen = random.Random(seed), 0
    with Disk(tmp_path) as disk:
        logdir, cell = disk.path / "logs", PRELUDE + CELL.format(10**6)
        for number in range(count):
            command = [sys.executable, "-c", NOTEBOOK, cell, logdir, "yes" * bool(number)]
            notebook = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            goal = seen + chance.randrange(1, EPOCHS_PER_CUT)
            try:
                wait_until(lambda: last_saved(logdir) > goal or notebook.poll() is not None)  # noqa: B023
                assert notebook.poll() is None
                # The record that named `goal` is synced, since a later one has taken its place.
                disk.cut_power()
            finally:
                everything = [notebook, *notebook.children(recursive=True)]
                for process in everything:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                notebook.wait()
                wait_until(lambda: all(map(is_gone, everything)))  # noqa: B023
            disk.restart()
            seen = last_saved(logdir)
            assert seen >= goal
            assert nbcluster.load(logdir).state == "interrupted"
            assert_whole(stored_in(logdir))
        source = CELL.format(seen + 2)
        resumed = trials.finish(source, logdir=logdir, resume=True)
        assert_same(resumed, trials.finish(source), "history")
        assert nbcluster.load(logdir).scalars == resumed.scalars
        assert not list(logdir.rglob(".draft-*"))


@pytest.mark.faults
@pytest.mark.wide
def test_a_power_cut(trials, tmp_path):
    cut_power(trials, tmp_path, count=1, seed=1)


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_power_cuts(trials, tmp_path):
    cut_power(trials, tmp_path, count=int(os.environ.get("SOAK_POWER_CUTS", 10)), seed=2)
