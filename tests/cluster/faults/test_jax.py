"""JAX on two hosts that pass for a TPU slice, with simulated devices."""

import dask.config
import pytest

from tests.client.stored.cells import result
from tests.cluster.faults.bed import Bed
from tests.cluster.faults.cells import gangs, saved_at
from tests.cluster.faults.test_strangers import listening, reaches
from tests.support import Cells, notices, wait_until
from tests.trainer.backends.jax.cells import (
    DISTRIBUTION,
    FIT,
    KERAS_MODEL,
    SETUP,
    assert_close,
    in_one_process,
)

pytestmark = [pytest.mark.backends("jax"), pytest.mark.faults, pytest.mark.timeout(900)]

# Only nbcluster sees a TPU. As on one, JAX's process index is not the rank.
STAND_IN = """
import wrapt

@wrapt.when_imported("nbcluster.cluster.worker.devices")
def plug_in(devices):
    devices.has_tpu = lambda: True

@wrapt.when_imported("jax._src.distributed")
def renumber(distributed):
    initialize = distributed.State.initialize

    def swapped(self, address, count, rank, *args, **kwargs):
        import os
        host = os.environ["TPU_WORKER_HOSTNAMES"].split(",")[-1]
        moved = f"{host}:{address.rpartition(':')[2]}"
        args = [moved if each == address else each for each in args]
        kwargs = {key: moved if each == address else each for key, each in kwargs.items()}
        initialize(self, moved, count, count - 1 - rank, *args, **kwargs)

    distributed.State.initialize = swapped
"""
GATED = """
import time
print("trainer", os.getpid())
told = os.environ["TPU_WORKER_ID"], os.environ["TPU_WORKER_HOSTNAMES"], jax.process_index()
def die_if_armed():
    while os.path.exists(armed):
        time.sleep(0.01)
"""


@pytest.mark.wide
def test_a_slice_is_closed_to_strangers_and_outlives_its_coordinators_host(
    folder, tmp_path, every_epoch
):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    (gate := tmp_path / "gate").touch()
    source = KERAS_MODEL + FIT.format(epochs=4)
    with Bed(tmp_path, workers=2, PYTHONPATH=str(tmp_path), NBCLUSTER_TPU_HOSTS="2") as bed:
        cells, network = Cells(bed.cluster), bed.network
        cells.local(SETUP)
        cells["armed"] = str(gate)
        with dask.config.set({"nbcluster.cpu-devices": 2}):
            run = cells.start(GATED + DISTRIBUTION + source, workers=None)
        wait_until(lambda: run.state.ended or saved_at(run) == (2, 0), 400)
        assert not run.state.ended, run.result()
        wait_until(lambda: "trainer" in run.logs(1))

        stranger, ranks = network.add_host(), [bed.trainer_of(run, rank) for rank in (0, 1)]
        # Gloo on each, and the coordinator.
        for count, (host, trainer), (peer, _) in zip((1, 2), ranks, ranks[::-1], strict=True):
            with network.on(host):
                ports = listening([trainer])
            assert len(ports) == count
            for port in ports:
                assert reaches(network, peer, host, port)
                assert not reaches(network, stranger, host, port)
                assert not reaches(network, 1, host, port)

        bed.kill(ranks[1][0])
        wait_until(lambda: "the run has 1 of 2" in notices(run))
        gate.unlink()
        hosts = f"{network.address(ranks[0][0])},{network.address(bed.add_worker())}"
        wait_until(lambda: run.state.ended, 400)
        assert result(run)["told"] == ("0", hosts, 1)
        assert_close(result(run)["out"], in_one_process(cells, source))
        assert gangs(run) == [2, 2]
        assert "Rank 1 was lost" in notices(run)
        assert "does not use that machine's TPU" in notices(run)
