"""Time to a fixed accuracy over a 100 Mbit/s link. `python -m benchmarks.network`, as root.

Both workers are in network namespaces of their own, and the scheduler and this process are in
the first one's.
"""

import tempfile
from contextlib import ExitStack

from benchmarks import wire, workload
from benchmarks.harness import pinned_cluster

MODES = {
    "exact": {},
    "--compress fp16": {"compress": "fp16"},
    "--sync-every 16": {"sync_every": 16},
    "--sync-every 64": {"sync_every": 64},
    "--sync-every 16 --outer-optimizer": {"sync_every": 16, "outer_optimizer": True},
    "--sync-every 64 --outer-optimizer": {"sync_every": 64, "outer_optimizer": True},
}
ACCURACY, STEPS_PER_TEST, MOST_TESTS = 0.86, 64, 24
CELL = f"""
import keras, time, tensorflow as tf

class Race(keras.callbacks.Callback):
    seconds = 0

    def on_epoch_begin(self, epoch, logs):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs):
        self.seconds += time.perf_counter() - self.began
        self.steps = (epoch + 1) * {STEPS_PER_TEST}
        self.accuracy = self.model.evaluate(*test, batch_size=2000, verbose=0)[1]
        self.model.stop_training = self.accuracy >= {ACCURACY}

data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(workload.BATCH)
model, race = workload.build(keras, "dense"), Race()
model.fit(data, steps_per_epoch={STEPS_PER_TEST}, epochs={MOST_TESTS}, verbose=0, callbacks=[race])
seconds, steps, accuracy = race.seconds, race.steps, race.accuracy
del keras, tf, model, data, race, Race
"""


def measure(seats):
    wire.cap(seats, 100e6)
    x, y = workload.load()
    names = {"workload": workload, "x": x, "y": y, "test": workload.load("t10k")}
    with ExitStack() as stack:
        logdir = stack.enter_context(tempfile.TemporaryDirectory())
        cluster, _ = pinned_cluster(stack, seats)
        exact = None
        for mode, flags in MODES.items():
            result = cluster.submit(CELL, names, seed=0, logdir=logdir, **flags).result()
            seconds, steps, accuracy = result["seconds"], result["steps"], result["accuracy"]
            exact = exact or seconds
            print(
                f"{mode:34}{seconds / steps * 1e3:5.1f} ms a step; {accuracy:.1%} after {steps:4} "
                f"steps and {seconds:5.1f} s: {exact / seconds:4.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    measure(seats) if (seats := wire.seats()) else wire.run_inside("-m", "benchmarks.network")
