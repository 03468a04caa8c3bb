"""Checkpoints by shard: recovery, resuming and forking, on any number of workers."""

import shutil
from textwrap import dedent

import dask.config
import pytest

import nbcluster
from nbcluster.protocol.events import Checkpointed, Formed
from tests.client.stored.cells import finish, modules_named_in, result
from tests.support import events_of, notices, wait_until
from tests.trainer.backends.torch.sharding.cells import (
    assert_close,
    assert_plain,
    in_one_process,
    outcome,
    training,
)

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600), pytest.mark.usefixtures("every_epoch")]


def test_recovery_is_bit_for_bit(cells, armed):
    expected = outcome(result(cells.start(source := training(dropout=0.2))))
    armed.touch()
    run = cells.start(source)
    assert_close(outcome(result(run)), expected, 0)
    assert "from its checkpoint after epoch 2" in notices(run)
    assert "could not" not in notices(run)


def test_it_is_resumed_on_another_number_of_workers_and_opens_whole(cells):
    import torch.distributed.checkpoint as dcp

    expected = in_one_process(cells, training(4))
    finish(cells, training(2), name="sharded")
    resumed = finish(cells, training(4), resume="sharded", workers=1)
    assert_close(outcome(result(resumed)), expected)

    model = nbcluster.load("sharded").checkpoint()
    assert_plain(model)
    assert_close(model.state_dict(), expected[0])
    assert modules_named_in(resumed.logdir) == set()

    # With PyTorch alone, from the checkpoint that two ranks saved.
    (file,) = resumed.logdir.glob("nbcluster-*/weights/epoch-0002.metadata")
    shutil.copy(file, file.with_name(".metadata"))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded := model.state_dict(), checkpoint_id=file.parent)
    assert_close(loaded, in_one_process(cells, training(2))[0])


@pytest.mark.wide
def test_it_is_resumed_on_more_workers_and_forked(cells):
    expected = in_one_process(cells, training(4))
    finish(cells, training(2), name="grown")
    resumed = finish(cells, training(4), resume="grown", workers=3)
    assert_close(outcome(result(resumed)), expected)
    assert_close(outcome(result(resumed.fork(1, epochs=4))), expected)


@pytest.mark.wide
def test_a_lost_worker_leaves_its_shards_to_the_others(cells, armed):
    expected = in_one_process(cells, source := training())
    source = source.replace("die_if_armed()", "die_with_the_worker()")
    cells.local("""
    def die_with_the_worker():
        if nbcluster.rank() == 2 and os.path.exists(armed):
            import psutil
            os.remove(armed)
            # It is not replaced, since its status is 0.
            psutil.Process().parent().parent().terminate()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    armed.touch()
    with nbcluster.connect(workers=3, user="shrinking") as cells.cluster:
        run = cells.start(source, workers=(2, 3))
        assert_close(outcome(result(run)), expected)
        assert [event.workers for event in events_of(run, Formed)][:2] == [3, 2]
        assert "from its checkpoint after epoch 2" in notices(run)


def test_no_rank_saves_more_than_its_share(cells, tmp_path):
    source = f"""
    import time
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(nn.Linear(1000, 1000, bias=False))
    for epoch in nbcluster.epochs(2, state=model):
        while epoch and not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
    """
    with dask.config.set({"nbcluster.ship.limit": "1 MB"}):
        run = cells.start(source)
    wait_until(lambda: events_of(run, Checkpointed))
    saved = cells.cluster._session.connection.checkpoint(run._tracker.spec.id, hold=False)
    assert saved.format == 3
    sizes = [sum(blob.size for blob in part.blobs) for part in saved.snapshots[0].parts]
    assert sizes == pytest.approx([2e6, 2e6], rel=0.05)
    assert sum(blob.size for blob in set(saved.blobs)) < 4.2e6
    (tmp_path / "go").touch()
    result(run)
    with pytest.raises(nbcluster.ClusterError, match=r"too large for the notebook.*\.metadata"):
        nbcluster.load(run.name).checkpoint()


@pytest.mark.wide
@pytest.mark.parametrize("where", ["saved_loops.BlobStore", "dcp.FileSystemWriter.write_data"])
def test_a_rank_that_cannot_write_stops_no_other(cells, where):
    owner, _, name = where.rpartition(".")
    fault = f"""
    import errno, torch.distributed.checkpoint as dcp
    from unittest import mock
    from nbcluster.trainer.checkpoint import saved_loops
    def fail_once():
        def fail(*_):
            patch.stop()
            raise OSError(errno.ENOSPC, "No space left on device")
        if nbcluster.rank() == 1:
            (patch := mock.patch.object({owner}, "{name}", fail)).start()
    """
    expected = in_one_process(cells, training())
    source = dedent(fault) + training(fault="fail_once()")
    run = cells.start(source)
    assert_close(outcome(result(run)), expected)
    assert "is full" in notices(run)
    assert [event.position.epochs_done for event in events_of(run, Checkpointed)] == [1, 2, 4]


@pytest.mark.wide
def test_another_layout_is_refused(cells):
    finish(cells, training(1), name="flat")
    mesh = ", mesh=dist.init_device_mesh('cpu', (1, 2), mesh_dim_names=('a', 'b'))"
    with pytest.raises(nbcluster.RemoteError, match="Shard the model in the same way"):
        result(cells.start(training(2, options=mesh), resume="flat"))


@pytest.mark.wide
def test_stored_weights_have_rank_0s_buffers(cells):
    import torch.distributed.checkpoint as dcp

    source = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7)))
    for epoch in nbcluster.epochs(1, state=model):
        for buffer in model.buffers():
            buffer.fill_(1 + nbcluster.rank())
    """
    (file,) = finish(cells, source, name="buffers").logdir.glob("nbcluster-*/weights/*.metadata")
    shutil.copy(file, file.with_name(".metadata"))
    expected = nbcluster.load("buffers").checkpoint().state_dict()
    loaded = {name: value * 0 for name, value in expected.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, checkpoint_id=file.parent)
    assert_close(loaded, dict(expected), 0)
    assert loaded["1.running_mean"].tolist() == [1] * 7
