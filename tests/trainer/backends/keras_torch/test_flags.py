"""The flags that change a step, and the ways in which its values travel."""

import dask.config
import pytest

from nbcluster import ClusterError
from nbcluster.keras_compat import VERSION
from tests.support import notices
from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process
from tests.trainer.backends.keras_torch.steps import custom_step

pytestmark = pytest.mark.backends("torch")

NORMALIZED = """
    import torch
    norm = {}
    stack = [layers.Dense(4), norm, layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6,)), *stack])
    model.compile(keras.optimizers.SGD(0.3), SPARSE)
    out = fit(model, x[:100] + 3, y[:100], batch_size=19, validation_data=(x, y))
    out["buffers"] = [buffer.numpy() for buffer in norm.buffers()]
"""
MASKED = """
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((5,)), *stack, layers.Dense(9, "softmax")])
    model.compile(keras.optimizers.SGD(0.3), SPARSE)
    out = fit(model, tokens[:100], tokens[:100, ::-1].copy())
"""
STATISTICS = {
    "Keras's": NORMALIZED.format("layers.BatchNormalization()"),
    "under a mask": MASKED,
    "PyTorch's": NORMALIZED.format("layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))"),
}
SEAM = """
    model = classifier()
    model.make_train_function()
    seam = model.train_function.seam
"""


@pytest.mark.parametrize("case", STATISTICS)
def test_sync_batchnorm_is_exact(cells, case):
    assert_parity(cells, STATISTICS[case], sync_batchnorm=True)


def test_a_synchronized_module_needs_no_flag(cells):
    assert_parity(cells, NORMALIZED.format("layers.TorchModuleWrapper(torch.nn.SyncBatchNorm(4))"))


def test_own_statistics_have_a_notice_and_leave_the_buffers_equal(cells):
    run = cells.finish(on_cluster(cells, STATISTICS["PyTorch's"] + "    print(out)"))
    assert run.logs(0) == run.logs(1)
    assert run.result()["out"]["buffers"][0].any()
    assert "`--sync-batchnorm` makes them equal" in notices(run)


def test_balance_moves_rows_and_stays_exact(cells):
    body = """
        import nbcluster, time
        rows = []
        class Slow(layers.Layer):
            def call(self, x):
                rows.append(len(x))
                time.sleep(0.004 * len(x) * nbcluster.rank())
                return x
        model = keras.Sequential([keras.Input((6,)), Slow(), layers.Dense(2)])
        model.compile("sgd", "mse")
        out = fit(model, x[:100], target[:100], epochs=3)
        print(rows[-1])
    """
    run = assert_parity(cells, body, balance=True)
    assert int(run.logs(0)) > 10 > int(run.logs(1))


def test_local_steps_of_a_custom_step_with_an_outer_optimizer(cells):
    """With a rate of 1 and no momentum, the outer step is the plain average."""
    body = custom_step("(error**2).sum()") + "print(out['weights'])"
    plain = cells.finish(on_cluster(cells, body, sync_every=2))
    outer = cells.finish(on_cluster(cells, body, sync_every=2, outer_optimizer="1,0"))
    assert outer.logs(0) == outer.logs(1)
    assert_close(outer.result()["out"], plain.result()["out"])
    wanted = on_one_process(body)["history"]["tracked"]
    assert_close(plain.result()["out"]["history"]["tracked"], wanted, 0.15)


def test_a_step_takes_one_collective(cells):
    body = f"""{SEAM}
    out = []
    for rows in (40, 40, 100):
        before = seam.gang.last_collective()[0]
        fit(model, x[:rows], y[:rows], epochs=1)
        out.append(seam.gang.last_collective()[0] - before)
    """
    # Calling for a checkpoint takes one more. With no share, only the first fit saves.
    with dask.config.set({"nbcluster.checkpoint.share": 0}):
        _, two_steps, five_steps = on_cluster(cells, body).result()["out"]
    assert five_steps - two_steps == 3


def test_a_process_group_can_sum_in_the_hosts_place(cells):
    """Gloo stands in for NCCL."""
    body = f"""{SEAM}
    import torch.distributed as dist
    from nbcluster.trainer.pytorch.rendezvous import open_store
    options, gang = dist.ProcessGroupGloo._Options(), seam.gang
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    gang.any(False, "test")
    gang.group = dist.ProcessGroupGloo(open_store(seam.cell.order), gang.rank, 2, options)
    gang.has_devices = True
    try:
        out = fit(model, x, y, validation_split=0.2)
    finally:
        gang.group, gang.has_devices = None, False
    """
    wanted = on_one_process("out = fit(classifier(), x, y, validation_split=0.2)")
    assert_close(on_cluster(cells, body).result()["out"], wanted)


@pytest.mark.skipif(VERSION < (3, 16), reason="Keras had no distribution on PyTorch")
def test_a_distribution_is_refused_by_name(cells):
    body = """
        model = classifier()
        mesh = keras.distribution.DeviceMesh((1,), ["batch"], ["cpu:0"])
        with keras.distribution.DataParallel(mesh).scope():
            out = fit(model, x, y)
    """
    with pytest.raises(ClusterError, match=r"`keras\.distribution` cannot span the workers"):
        on_cluster(cells, body).result()
