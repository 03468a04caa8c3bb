"""Machines that vanish, get notice, join, freeze, lose their links or run out of room."""

import os
import signal

import dask.config
import pytest

import nbcluster
from nbcluster import RemoteError
from tests.cluster.faults.bed import Bed
from tests.cluster.faults.cells import Trials, assert_same, gangs, gated, result, said, saved_at
from tests.support import every_backend, in_ci, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]

ROUNDING = 1e-4


@pytest.fixture
def impatient():
    with dask.config.set({"nbcluster.stall-timeout": "5s"}):
        yield


def held(hosts, *gates, **flags):
    """A run that stands at the first gate, with a checkpoint just before it."""
    run = hosts.start(gated(), *gates, **flags)
    reach(hosts, run, gates[0])
    return run


def reach(hosts, run, gate):
    epoch = int(gate.partition("-")[2])
    wait_until(lambda: hosts.is_at(gate) and saved_at(run) == (epoch, 0) and run.state == "running")
    wait_until(lambda: "trainer" in run.logs(run._tracker.workers - 1))


@every_backend
@pytest.mark.wide_under("jax torch")
def test_rank_0s_machine_is_lost_and_replaced(bed, hosts, undisturbed, every_epoch):
    run = held(hosts, "epoch-3")
    host, _ = bed.trainer_of(run, 0)
    bed.kill(host)
    wait_until(lambda: "Waiting for workers: the run has 1 of 2." in said(run))
    assert run.state == "recovering"
    hosts.open("epoch-3")
    bed.add_worker()
    assert_same(run, undisturbed, "history")
    assert "after epoch 3 (restart 1 of 3)" in said(run)[0]
    assert run.logs().count("step 2 0") == 1


@every_backend
@pytest.mark.wide_under("torch")
def test_a_range_shrinks_at_once_and_grows_at_an_epoch_end(bed, hosts, undisturbed, every_epoch):
    run = held(hosts, "epoch-1", "step-3", workers="1:2")
    bed.kill(bed.trainer_of(run, 1)[0])
    wait_until(lambda: gangs(run) == [2, 1])
    hosts.open("epoch-1")
    wait_until(lambda: hosts.is_at("step-3"))
    bed.add_worker()
    bed.await_workers(2)
    hosts.open("step-3")
    assert_same(run, undisturbed, tolerance=ROUNDING)
    assert gangs(run) == [2, 1, 2]
    # The order to grow may reach rank 0 just after the few steps left of epoch 4.
    grew = "More workers are free. The run goes on from its checkpoint after epoch {}."
    assert said(run)[1] in (grew.format(4), grew.format(5))


@pytest.mark.parametrize("to", in_ci(["the nanny", "every process"], "every process"))
def test_sigterm_saves_a_checkpoint_first(bed, hosts, to):
    source = """
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).repeat()
    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: print(batch))
    model.fit(data, steps_per_epoch=10**9, verbose=0, callbacks=[watch])
    del data, watch
    """
    bed.kill(next(iter(bed.workers)))
    host = bed.add_worker(nanny=True)
    bed.await_workers(2)
    run = hosts.start(source, workers=(1, 2), max_restarts=0)
    wait_until(lambda: run.scalars)
    if to == "the nanny":
        bed.workers[host].terminate()
    else:
        bed.signal(host, signal.SIGTERM)
    wait_until(lambda: gangs(run) == [2, 1] and run.state == "running")
    _, step = saved_at(run)
    wait_until(lambda: len(run.scalars["train/batch_loss"]) > step)
    run.stop()
    done = result(run)["model"].optimizer.iterations.numpy()
    steps = [int(line) for line in run.logs().splitlines() if line.isdigit()]
    assert steps == list(range(done))
    assert f"was told to end. The run goes on from its checkpoint at step {step} of" in said(run)[0]
    bed.workers[host].wait(60)


def test_a_frozen_trainer_then_a_frozen_machine(bed, hosts, undisturbed, every_epoch, impatient):
    run = held(hosts, "epoch-1", "epoch-3")
    bed.trainer_of(run, 1)[1].suspend()
    wait_until(lambda: run.state == "recovering")
    hosts.open("epoch-1")
    reach(hosts, run, "epoch-3")
    host, _ = bed.trainer_of(run, 0)
    bed.signal(host, signal.SIGSTOP)
    wait_until(lambda: run.state == "recovering")
    hosts.open("epoch-3")
    bed.signal(host, signal.SIGCONT)
    assert_same(run, undisturbed, "history")
    assert said(run)[0].startswith("Rank 1 was lost. Its trainer on")
    assert "was frozen for 5 s" in said(run)[0]
    assert f"tcp://{bed.network.address(host)}:" in said(run)[1]
    assert "was silent for 5 s" in said(run)[1]


def test_an_unplugged_machine_is_named_and_comes_back(
    bed, hosts, undisturbed, every_epoch, impatient
):
    run = held(hosts, "epoch-2")
    host, _ = bed.trainer_of(run, 1)
    bed.network.plug(host, False)
    hosts.open("epoch-2")
    try:
        wait_until(lambda: run.state == "recovering" and said(run))
    finally:
        bed.network.plug(host, True)
    assert_same(run, undisturbed, "history")
    assert f"{bed.network.address(host)}:" in said(run)[0]


def test_a_link_between_ranks_is_cut(bed, hosts, undisturbed, every_epoch, impatient):
    run = held(hosts, "epoch-2", workers="1:2")
    with bed.network.cut(*bed.workers):
        hosts.open("epoch-2")
        assert_same(run, undisturbed, tolerance=ROUNDING)
        assert gangs(run) == [2, 1]
        assert "could not reach rank" in said(run)[0]

        never_meets = hosts.start("", max_restarts=0)
        with pytest.raises(
            RemoteError, match=r"could not reach rank \d at 10\.78\.0\.\d+:\d+ for 5"
        ):
            result(never_meets)


def test_a_long_computation_a_sleep_and_a_pause_are_not_faults(hosts, impatient):
    source = """
    import ctypes
    def on_epoch_begin(epoch, logs):
        if epoch == 0 and nbcluster.rank() == 0:
            # No other thread runs meanwhile, as in a compiler that holds the GIL.
            sys.setswitchinterval(60)
            end = time.monotonic() + 8
            while time.monotonic() < end:
                pass
            sys.setswitchinterval(0.005)
        if epoch == 1 and nbcluster.rank() == 1:
            gate("asleep")
    import sys
    model.fit(x, y, epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin)])
    """
    run = hosts.start(source, "asleep", step=True)
    wait_until(lambda: run.state == "paused")
    statuses = len(run._tracker.events_from(0))
    # Each rank reports once a second, so this is a pause of twice the limit.
    wait_until(lambda: len(run._tracker.events_from(statuses)) > 20)
    assert said(run) == []
    run.resume()
    (told,) = wait_until(lambda: said(run))
    assert told.startswith("Rank 1, on tcp://")
    assert 'gate("asleep")' in told
    hosts.open("asleep")
    result(run)
    assert gangs(run) == [2]


def test_out_of_memory_says_so(bed, hosts, tmp_path):
    with pytest.raises(RemoteError, match=r"(?s)MemoryError.*ran out of memory"):
        result(hosts.start("np.ones(2**45)"))

    # The system's own killer cannot be set off safely, so the cell does as it would.
    statistics = tmp_path / "vmstat"
    statistics.write_text("oom_kill 0\n")
    module = "import nbcluster.cluster.worker.trainer_process as t"
    bed.cluster.client.run(exec, f"{module}; t.MEMORY_STATISTICS = t.Path('{statistics}')")
    source = f"open('{statistics}', 'w').write('oom_kill 1'); os.kill(os.getpid(), signal.SIGKILL)"
    with pytest.raises(RemoteError, match="ran out of memory and was killed"):
        result(hosts.start(source, workers=1, max_restarts=0))
    statistics.write_text("oom_kill 0\n")


def test_a_full_disk_says_so_and_costs_only_checkpoints(bed, hosts):
    bed.keep(0)
    bed.add_worker(disk="8m")
    bed.await_workers(1)
    try:
        with pytest.raises(RemoteError, match="the disk of its machine is full"):
            bed.cluster.submit("len(big)", {"big": bytearray(2**24)}).result(150)
        with pytest.raises(RemoteError, match=r"(?s)No space left.*The disk of \S+ is full"):
            result(hosts.start("open('big', 'wb').write(bytes(2**24))", workers=1))
        source = """
        import shutil
        open("filler", "wb").write(bytes(shutil.disk_usage(".").free - 2**16))
        model.fit(np.ones((4, 4)), np.ones(4), verbose=0, callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(np.ones(2**17)))
        ])
        os.remove("filler")
        """
        run = hosts.finish("seen = []\n" + source.replace("\n        ", "\n"), workers=1)
        assert (run.state, run.epoch) == ("finished", 1)
        assert "Training goes on without it: the disk of" in said(run)[0]
    finally:
        bed.keep(0)


@pytest.mark.wide
def test_inputs_that_no_run_uses_give_way_on_a_full_disk(bed):
    def run(source, megabytes):
        big = bytearray(os.urandom(megabytes * 10**6))
        return bed.cluster.submit(source, {"big": big}).result(150)

    bed.keep(0)
    bed.add_worker(disk="16m")
    bed.await_workers(1)
    try:
        for _ in range(3):
            assert run("size = len(big)", 9)["size"] == 9 * 10**6
        assert len(run("result = bytearray(9 * 10**6) + big", 1)["result"]) == 10**7
        source = """
import os, shutil, time
with open("own", "wb", buffering=0) as file:
    for _ in range(10):
        while shutil.disk_usage(".").free < 10**6:
            time.sleep(0.05)
        file.write(big)
os.remove("own")
"""
        run(source, 1)
    finally:
        bed.keep(0)


def test_the_checkpoint_outlasts_the_scheduler(folder, tmp_path, every_epoch):
    with Bed(tmp_path, workers=1) as bed:
        hosts = Trials(bed.cluster, tmp_path / "faults")
        run = held(hosts, "epoch-2", workers=1, name="long")
        wait_until(lambda: saved_at(run) == (2, 0))
        assert nbcluster.load("long").checkpoint().optimizer.iterations.numpy() == 12
        bed.scheduler.kill()
        with pytest.raises(RemoteError, match=r"(?s)not answering.*as it was after epoch 2"):
            result(run)
        assert bed.cluster.attach("long").checkpoint().optimizer.iterations.numpy() == 12
