"""What TensorFlow does with GPUs and TPUs, as far as a machine with neither can show."""

import os

import distributed  # noqa: F401 (a worker has its settings loaded)
import numpy as np
import pytest

import nbcluster
from nbcluster.cluster.worker.recipe import trainer_environment
from nbcluster.protocol import tested
from nbcluster.protocol.events import Refused
from nbcluster.trainer.backends.tensorflow.strategy_choice import choose
from tests.support import Cells, events_of, wait_until


@pytest.mark.parametrize(
    ("asked", "ranks", "gpus", "expected"),
    [
        ("auto", 1, 0, ("mirrored", "CPU", 1, "RING")),
        ("auto", 1, 8, ("mirrored", "GPU", 8, "NCCL")),
        ("auto", 4, 0, ("multiworker", "CPU", 1, "RING")),
        ("auto", 4, 2, ("multiworker", "GPU", 2, "NCCL")),
        ("mirrored", 1, 2, ("mirrored", "GPU", 2, "NCCL")),
        ("multiworker", 1, 2, ("multiworker", "GPU", 2, "NCCL")),
        ("none", 3, 2, ("none", "GPU", 1, "NCCL")),
    ],
)
def test_the_strategy_follows_the_ranks_and_devices(asked, ranks, gpus, expected):
    choice = choose(asked, ranks, gpus, cpu_devices=1)
    assert (choice.strategy, choice.device, choice.replicas, choice.collectives) == expected


def test_the_strategys_own_collectives_follow_the_choice(cells):
    cells.remote("""
    import tensorflow as tf
    chosen = tf.distribute.get_strategy().extended._communication_options.implementation.name
    """)
    assert cells["chosen"] == "RING"


def test_gpu_memory_grows_unless_the_worker_says_otherwise(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    assert trainer_environment()["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
    assert trainer_environment()["TF_FORCE_GPU_ALLOW_GROWTH"] == "false"


@pytest.mark.parity
@pytest.mark.wide
def test_a_tpu_run_needs_one_worker_with_a_tpu(cells):
    with pytest.raises(nbcluster.ClusterError, match="'tpu' uses the devices of one worker"):
        cells.start("pass", strategy="tpu", workers=2)
    with pytest.raises(nbcluster.RemoteError, match="needs a TPU, but TensorFlow finds none on"):
        cells.remote("pass", strategy="tpu", workers=None)


# TensorFlow's three TPU calls, answered by two mirrored CPU devices. The resolver is the real one.
STAND_IN = """
import wrapt

@wrapt.when_imported("nbcluster.trainer.backends.tensorflow.tpu")
def stand_in(tpu):
    tf = tpu.tf
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.list_physical_devices = lambda kind=None: [cpu] if kind != "GPU" else []
    started = []
    tf.tpu.experimental.initialize_tpu_system = started.append

    class TPUStrategy(tf.distribute.MirroredStrategy):
        def __init__(self, resolver):
            assert started == [resolver] and resolver.master() == ""
            super().__init__(["CPU:0", "CPU:1"])

    tf.distribute.TPUStrategy = TPUStrategy
"""
MODEL = """
import keras, nbcluster, numpy as np
x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
"""
FIT = "history = model.fit(x, y, batch_size=8, epochs={}, shuffle=False, verbose=0).history"


@pytest.mark.parity
def test_a_tpu_trainer_runs_stock_keras_with_reports_and_controls(folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with nbcluster.connect(workers=1) as cluster:
        cells = Cells(cluster)
        cells.local(MODEL + FIT.format(1) + "\nmodel.optimizer.learning_rate = 0.01\n")
        cells.local(FIT.format(1))
        expected, errors = cells["model"].get_weights(), cells["history"]["mae"]
        cells.local(MODEL)
        ours = "\nimport sys; overridden = 'nbcluster.trainer.keras.overrides' in sys.modules"
        run = cells.start(FIT.format(5) + ours, strategy="tpu", workers=1, step=True)
        wait_until(lambda: run.state.ended or (run.state, run.epoch) == ("paused", 1))
        assert not run.state.ended, run.result()
        run.set(learning_rate=0.01)
        run.set(epochs=9)
        run.step()
        wait_until(lambda: run.state.ended or (run.state, run.epoch) == ("paused", 2))
        run.stop()
        cells.finish(run)
        assert (run.state, cells["overridden"]) == ("stopped", False)
        assert "cannot go past its 5 epochs" in events_of(run, Refused)[0].reason
        for found, wanted in zip(cells["model"].get_weights(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
        assert run.scalars["train/epoch_mae"][1][1] == cells["history"]["mae"][1]
        # Older versions of stock Keras add a metric up otherwise under a strategy.
        exact = cells["keras"].__version__.startswith(tested.spelled(tested.NEWEST["keras"]))
        np.testing.assert_allclose(cells["history"]["mae"][1], errors[0], 1e-5 if exact else 1e-2)
        own = "for epoch in nbcluster.epochs(3, state=[model]): pass"
        assert cells.remote(own, strategy="tpu", workers=1).epoch == 3
