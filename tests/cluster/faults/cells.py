"""Cells that can be disturbed at a chosen step, and comparing two runs of one."""

import warnings
from textwrap import dedent

import numpy as np

import nbcluster
from nbcluster.protocol.events import Checkpointed, Formed, Notice
from tests.support import PATIENCE, events_of

PRELUDE = """
import os, signal, time, keras, nbcluster, numpy as np
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

def fault(name, rank=0, number=signal.SIGKILL):
    '''Signals this trainer the first time that it comes here, if the test has armed that.'''
    if nbcluster.rank() == rank and os.path.exists(armed := os.path.join(faults, name)):
        os.remove(armed)
        os.kill(os.getpid(), number)

def gate(name):
    '''Waits here while the test holds it shut.'''
    open(os.path.join(faults, f"at-{name}"), "w").close()
    while os.path.exists(os.path.join(faults, name)):
        time.sleep(0.01)

print("trainer", os.getpid())
x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
y = x @ np.arange(4, dtype="float32")[:, None]
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
"""


def gated(epochs=6):
    """Training that a test can hold at the start of any epoch, and at its second step."""
    return f"""
class Gates(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.epoch = epoch
        gate(f"epoch-{{epoch}}")
    def on_train_batch_begin(self, batch, logs):
        print("step", self.epoch, batch)
        if batch == 1:
            gate(f"step-{{self.epoch}}")
history = model.fit(x, y, batch_size=16, epochs={epochs}, verbose=0, callbacks=[Gates()]).history
"""


class Trials:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        folder.mkdir(exist_ok=True)

    def start(self, source, *armed, **flags):
        for path in self.folder.iterdir():
            path.unlink()
        for name in armed:
            (self.folder / name).touch()
        names = {"faults": str(self.folder)}
        flags = {"workers": 2, "seed": 7} | flags
        return self.cluster.submit(PRELUDE + dedent(source), names, **flags)

    def finish(self, source, *armed, **flags):
        run = self.start(source, *armed, **flags)
        result(run, (1 + len(armed)) * PATIENCE)
        assert not [name for name in armed if (self.folder / name).exists()]
        return run

    def is_at(self, gate):
        return (self.folder / f"at-{gate}").exists()

    def open(self, gate):
        (self.folder / gate).unlink()


def result(run, timeout=PATIENCE):
    with warnings.catch_warnings(action="ignore", category=nbcluster.ClusterWarning):
        return run.result(timeout)


def saved_at(run):
    """Epochs and steps."""
    positions = [event.position for event in events_of(run, Checkpointed)]
    return (positions[-1].epochs_done, positions[-1].steps_done) if positions else None


def gangs(run):
    return [event.workers for event in events_of(run, Formed)]


def said(run):
    return [event.text for event in events_of(run, Notice)]


def assert_same(run, expected, *names, tolerance=0):
    """Bit for bit, unless the number of workers has changed the order of the sums."""
    found, wanted = result(run), result(expected)
    pairs = [(found["model"].get_weights(), wanted["model"].get_weights())]
    assert run.scalars.keys() == expected.scalars.keys()
    pairs += [([points], [expected.scalars[key]]) for key, points in run.scalars.items()]
    for ours, theirs in pairs:
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
    for name in names:
        np.testing.assert_equal(found[name], wanted[name], err_msg=name)
    assert run.epoch == expected.epoch
