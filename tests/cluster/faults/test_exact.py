"""A run whose trainers are killed ends bit for bit as an undisturbed one does."""

import dask.config
import psutil
import pytest

from nbcluster import RemoteError
from nbcluster.protocol.events import Applied
from tests.cluster.faults.cells import assert_same, gangs, gated, result, said, saved_at
from tests.support import events_of, every_backend, other_backends, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]

TWO_FITS = """
class Noise(keras.layers.Layer):
    def call(self, inputs, training=False):
        return inputs + 0.1 * tf.random.normal(tf.shape(inputs)) if training else inputs

class Watch(keras.callbacks.Callback):
    def __init__(self, name):
        self.name, self.draws = name, []
    def on_epoch_begin(self, epoch, logs):
        self.epoch = epoch
        self.draws.append(np.random.rand())
    def on_train_batch_begin(self, batch, logs):
        fault(f"{self.name} {self.epoch} {batch}", rank=self.epoch % 2)
        print("step", self.name, self.epoch, batch)
    def on_epoch_end(self, epoch, logs):
        seen.append(logs["loss"])
        tf.summary.scalar("own", len(seen), step=len(seen))
    def on_train_end(self, logs):
        self.last = logs["loss"]

layers = keras.layers
model = keras.Sequential([
    keras.Input((4,)), Noise(), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2),
    layers.Dense(1),
])
model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
seen, watches = [], [Watch("first"), Watch("second")]
callbacks = [
    watches[0],
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=1000),
    keras.callbacks.EarlyStopping(min_delta=1000, patience=3, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint("first.weights.h5", save_weights_only=True, save_freq=7),
    keras.callbacks.CSVLogger("log.csv"),
]
first = model.fit(
    x, y, batch_size=20, epochs=9, validation_split=0.25, callbacks=callbacks, verbose=0
).history
between = model.predict(x, verbose=0), np.random.rand(), open("log.csv").read()

jitter = layers.GaussianNoise(0.1)
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).batch(32)
data = data.map(lambda a, b: (jitter(a, training=True) + tf.random.uniform([]), b)).prefetch(2)
model.compile(keras.optimizers.RMSprop(0.01), "mse")
second = model.fit(data, epochs=4, callbacks=watches[1:], verbose=0).history
saved = os.path.exists("first.weights.h5")
state = [(w.draws, w.last) for w in watches], [v.numpy() for v in model.optimizer.variables]
del Watch, watches, callbacks, data
"""


def test_two_fits_with_callbacks_dropout_and_augmentation(trials, every_step):
    expected = trials.finish(TWO_FITS)
    run = trials.finish(TWO_FITS, "first 2 3", "second 1 0", "second 3 2")
    assert_same(run, expected, "first", "second", "between", "seen", "saved", "state")
    assert len(result(run)["first"]["loss"]) == 4
    assert run.logs().count("step first 2 2") == run.logs().count("step second 0 2") == 1
    normalization, *told = said(run)
    assert normalization.startswith("BatchNormalization uses")
    assert "Rank 0 was lost. Its trainer on" in told[0]
    assert "at step 3 of epoch 3 (restart 1 of 3)" in told[0]
    assert "at step 2 of epoch 4 of training loop 2 (restart 3 of 3)" in told[2]
    assert [mark.label for mark in events_of(run, Applied)] == ["recovered"] * 3


WITHOUT_TENSORFLOW = """
import torch
class Faults(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        draws.append([np.random.rand(), float(keras.random.uniform(())), float(torch.rand(()))])
    def on_train_batch_begin(self, batch, logs):
        step = int(self.model.optimizer.iterations.numpy())
        fault(f"step {step}", rank=step % 2)

layers = keras.layers
model = keras.Sequential([
    keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2),
    layers.Dense(1),
])
model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
draws, options = [], dict(epochs=3, verbose=0)
options["callbacks"] = [Faults(), keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=1000)]
histories = [
    model.fit(x, y, batch_size=20, validation_split=0.25, **options).history,
    model.fit(torch.utils.data.DataLoader(rows, 32, shuffle=True), **options).history,
]
del Faults, options, rows
"""


@other_backends
def test_dropout_moving_statistics_and_a_shuffled_loader(trials, every_step):
    expected = trials.finish(WITHOUT_TENSORFLOW, sync_batchnorm=True)
    run = trials.finish(WITHOUT_TENSORFLOW, "step 6", "step 19", sync_batchnorm=True)
    assert_same(run, expected, "histories", "draws")
    assert [text[:15] for text in said(run)] == ["Rank 0 was lost", "Rank 1 was lost"]


TORCH_PARTS = """
import torch
class Holder(keras.Model):
    def __init__(self):
        super().__init__()
        norm, drop = torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), norm, drop, torch.nn.Linear(4, 1))
        self.own = torch.optim.Adam(self.parameters(), 0.05)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.own, 3, 0.5)
        self.outside_steps, self.built = 0, True
    def call(self, x):
        return self.body(x)
    def train_step(self, data):
        self.zero_grad()
        loss = ((self(data[0]).flatten() - data[1].flatten()) ** 2).mean()
        loss.backward()
        self.own.step()
        outside.step()
        self.schedule.step()
        self.outside_steps += 1
        return {"loss": loss}

class Faults(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        fault(f"step {self.model.schedule.last_epoch}", rank=1)

model = Holder()
outside = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
model.compile()
history = model.fit(x, y, batch_size=20, epochs=3, callbacks=[Faults()], verbose=0).history
state = [buffer.numpy() for buffer in model.buffers()], model.outside_steps
del Faults
"""


@pytest.mark.backends("torch")
def test_torch_modules_optimizers_and_schedulers(trials, every_step):
    expected = trials.finish(TORCH_PARTS)
    run = trials.finish(TORCH_PARTS, "step 7")
    assert_same(run, expected, "history", "state")
    assert result(run)["state"][1] == 15
    assert "at step 2 of epoch 2" in said(run)[-1]


INPUTS = """
import tensorflow as tf
keras.utils.set_random_seed(3)
class Faults(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        fault(f"step {int(self.model.optimizer.iterations.numpy())}", rank=1)

class Rows(keras.utils.PyDataset):
    order = np.arange(96)
    def __len__(self):
        return 3
    def __getitem__(self, index):
        rows = self.order[32 * index : 32 * index + 32]
        return x[rows], y[rows]
    def on_epoch_end(self):
        self.order = np.random.permutation(96)

rows = tf.data.Dataset.from_tensor_slices((x, y))
decoded = rows.map(lambda a, b: (a * 2, b)).shuffle(96).batch(32)
options = dict(epochs=3, callbacks=[Faults()], verbose=0, shuffle=False)
histories = [
    model.fit(rows.shuffle(96).repeat().batch(20), steps_per_epoch=3, **options).history,
    model.fit(decoded, validation_data=decoded.take(1), **options).history,
    model.fit(Rows(), validation_data=Rows(), validation_steps=1, **options).history,
    model.fit(rows.filter(lambda a, b: a[0] < 9).shuffle(96).batch(32), **options).history,
]
del Faults, Rows, options, rows, decoded
"""


@every_backend
@pytest.mark.wide
def test_every_kind_of_input_is_wound_forward(trials, every_step):
    expected = trials.finish(INPUTS)
    run = trials.finish(INPUTS, "step 5", "step 14", "step 23", "step 32", max_restarts=4)
    assert_same(run, expected, "histories")
    assert len(said(run)) == 4


SPLIT_INPUTS = """
import tensorflow as tf
class Faults(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        fault(f"step {int(self.model.optimizer.iterations.numpy())}", rank=1)

def jitter(a, b):
    return a + tf.random.normal([4]), b
def mix(a, b):
    return a - tf.reduce_mean(a, 0), b
rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).map(jitter)
options = dict(epochs=3, callbacks=[Faults()], verbose=0)
histories = [
    model.fit(rows.shuffle(9).batch(32), **options).history,
    model.fit(rows.batch(32).map(mix), **options).history,
    model.fit(rows.cache().shuffle(96).batch(32), **options).history,
]
del Faults, options, rows
"""


@pytest.mark.wide
@every_backend
def test_so_is_every_kind_of_split_input(trials, every_step):
    expected = trials.finish(SPLIT_INPUTS)
    run = trials.finish(SPLIT_INPUTS, "step 4", "step 14", "step 22")
    assert_same(run, expected, "histories")
    assert len(said(run)) == 3


OWN_LOOPS = """
keras.utils.set_random_seed(5)
strategy = tf.distribute.get_strategy()
model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(0.01)
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).batch(32)
data = strategy.experimental_distribute_dataset(data)

@tf.function
def step(a, b):
    def replica(a, b):
        with tf.GradientTape() as tape:
            errors = (model(a + tf.random.normal(tf.shape(a))) - b)[:, 0] ** 2
            loss = tf.nn.compute_average_loss(errors)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss
    return strategy.reduce("sum", strategy.run(replica, (a, b)), axis=None)

losses, best, rng = [], 1e9, np.random.default_rng()
for epoch in nbcluster.epochs(4, state=[model, optimizer]):
    fault(f"top {epoch}")
    print("epoch", epoch)
    for a, b in data:
        loss = float(step(a, b))
    best = min(best, loss)
    model.layers[0].patience = epoch
    losses.append((loss, rng.random()))
    tf.summary.scalar("loss", loss, step=epoch)

patience = model.layers[0].patience
def tune():
    total = 0
    for epoch in nbcluster.epochs(3, state=model):
        fault(f"inner {epoch}", rank=1)
        total += model.fit(x, y, batch_size=48, verbose=0).history["loss"][0]
    return total

model.compile("sgd", "mse")
total = tune()
listed = [fault(f"listed {epoch}") or epoch for epoch in nbcluster.epochs(3, state=model)]
del step, data, strategy, tune
"""


def test_own_loops_with_their_plain_variables(trials, every_epoch):
    expected = trials.finish(OWN_LOOPS)
    run = trials.finish(OWN_LOOPS, "top 3", "inner 2", "listed 2")
    assert_same(run, expected, "losses", "best", "epoch", "loss", "total", "listed", "patience")
    assert run.logs().count("epoch 0") == 1


def test_what_a_checkpoint_cannot_hold_is_named(trials, every_epoch):
    source = """
    from tqdm import tqdm
    data, numbers = tf.data.Dataset.range(3), iter(range(9))
    noise = tf.function(lambda: tf.random.normal([]))
    noise()
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(2**21), 2**20)
    for epoch in tqdm(nbcluster.epochs(4, state=model), disable=True):
        data = data.batch(1)
        model.compile("sgd", "mae")
    counted = []
    for index, epoch in enumerate(tqdm(nbcluster.epochs(3, state=model), disable=True)):
        fault(f"counted {epoch}")
        counted.append((index, epoch))
    del data, numbers, noise, windows
    """
    run = trials.finish(source, "counted 2", workers=1)
    assert result(run)["counted"] == [(0, 0), (1, 1), (2, 2)]
    assert "`noise` was first called before the loop" in said(run)[1]
    assert "could not hold `numbers`, `data`, `model.optimizer`" in said(run)[2]


def test_controls_and_a_pause_survive(trials):
    def steered(*, is_killed):
        run = trials.start(gated(3), step=True, sync_every=4)
        wait_until(lambda: run.state == "paused")
        run.set(epochs=4, learning_rate=0.5)
        run.step()
        wait_until(lambda: run.state == "paused" and run.epoch == 2)
        if is_killed:
            wait_until(lambda: saved_at(run) == (2, 0))
            psutil.Process(int(run.logs(1).split()[1])).kill()
            wait_until(lambda: run.state == "recovering")
            wait_until(lambda: run.state == "paused")
            assert run.epoch == 2
        run.resume()
        result(run)
        return run

    assert_same(steered(is_killed=True), steered(is_killed=False), "history")


def test_other_data_on_the_second_pass_is_refused_and_the_checkpoint_offered(trials, every_epoch):
    source = """
    y = y + (not os.path.exists(os.path.join(faults, "now")))
    def on_epoch_end(epoch, logs):
        print(model.get_weights()[-1])
    watch = keras.callbacks.LambdaCallback(lambda e, _: e == 2 and fault("now"), on_epoch_end)
    model.fit(x, y, epochs=3, verbose=0, callbacks=[watch])
    """
    run = trials.start(source, "now", name="changing")
    with pytest.raises(RemoteError, match=r"(?s)got other data.*attach\('changing'\).checkpoint"):
        result(run)
    model = trials.cluster.attach("changing").checkpoint()
    assert str(model.get_weights()[-1]) == run.logs().splitlines()[2]


def test_reading_the_input_again_has_a_time_limit(trials, every_epoch):
    source = """
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).repeat().batch(8)
    watch = keras.callbacks.LambdaCallback(lambda epoch, logs: fault(f"epoch {epoch}"))
    model.fit(data, steps_per_epoch=20, epochs=5, verbose=0, callbacks=[watch])
    del data, watch
    """
    with dask.config.set({"nbcluster.recovery.replay": 0}):
        run = trials.finish(source, "epoch 3", workers=1)
    assert result(run)["model"].optimizer.iterations.numpy() == 100
    assert "another order than in an undisturbed run" in said(run)[-1]


def test_the_cells_own_exception_is_never_retried(trials):
    run = trials.start(gated(1) + "print('once')\nassert nbcluster.rank() == 0\n" + gated(1))
    with pytest.raises(RemoteError, match="AssertionError"):
        result(run)
    assert (run.logs().count("once"), said(run)) == (1, [])


def test_restarts_run_out(trials, every_epoch):
    run = trials.start(
        gated(1) + "os._exit(3)",
        workers=1,
        max_restarts=1,
    )
    with pytest.raises(
        RemoteError, match=r"(?s)exited with code 3.*--max-restarts 1.*after epoch 1"
    ):
        result(run)
    assert gangs(run) == [1, 1]
    assert run.checkpoint().optimizer.iterations.numpy() == 6
