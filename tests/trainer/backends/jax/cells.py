"""Training cells that give the same in the notebook and on any number of workers."""

import numpy as np

SETUP = """
import os, signal, nbcluster, jax, optax, keras, numpy as np, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def die_if_armed():
    if os.path.exists(armed) and open(armed).read() == str(nbcluster.rank()):
        os.remove(armed)
        os.kill(os.getpid(), signal.SIGKILL)

def spread(tree, *axes):
    # Over all devices, along these axes of each matrix.
    mesh = Mesh(np.array(jax.devices()), ("all",))
    place = lambda a: jax.device_put(a, NamedSharding(mesh, P(*axes) if a.ndim == 2 else P()))
    return jax.tree.map(place, tree)

x = np.random.default_rng(0).normal(size=(24, 6)).astype("float32")
y = x[:, :4] * x[:, 2:]
"""

OPTAX = """
tx = optax.inject_hyperparams(optax.adam)(learning_rate=0.05)
key, *others = jax.random.split(jax.random.key(0), 3)
first = [jax.random.normal(k, shape) for k, shape in zip(others, [(6, 12), (12, 4)])]
best = params = spread(dict(zip("ab", first)), "all")
opt_state = tx.init(params)

@jax.jit
def step(params, opt_state, key, rows, targets):
    def loss_of(params):
        hidden = jnp.tanh(rows @ params["a"])
        kept = jax.random.bernoulli(key, 0.8, hidden.shape)
        return jnp.mean(((hidden * kept) @ params["b"] - targets) ** 2)
    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, opt_state = tx.update(gradients, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss

losses = []
for epoch in nbcluster.epochs({epochs}, state=[params, opt_state]):
    for at in (0, 12):
        if (epoch, at) == (2, 12):
            die_if_armed()
        key, own = jax.random.split(key)
        batch = spread((x[at : at + 12], y[at : at + 12]), "all")
        params, opt_state, loss = step(params, opt_state, own, *batch)
        losses.append(loss)
    best = params if epoch == 0 else best
out = params, best, opt_state.inner_state, losses, jax.random.key_data(key)
"""

NNX_MODEL = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(6, 12, rngs=rngs), nnx.Linear(12, 4, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(12, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    def __call__(self, rows):
        return self.last(self.drop(self.norm(nnx.relu(self.first(rows)))))

model = Net(nnx.Rngs(0))

@nnx.jit
def step(model, optimizer, rows, targets):
    loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(rows) - targets) ** 2))(model)
    optimizer.update(model, gradients)
    return loss
"""
NNX = """
nnx.update(model, spread(nnx.state(model, nnx.Param), "all"))
tx = optax.inject_hyperparams(optax.sgd)(learning_rate=0.05, momentum=0.9)
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
for epoch in nbcluster.epochs({epochs}, state=[model, optimizer]):
    if epoch == 2:
        die_if_armed()
    loss = step(model, optimizer, *spread((x, y), "all"))
    if epoch == 1:
        model.norm.use_running_average = True
out = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)), nnx.state(optimizer), loss
"""

LINEN = """
from flax import linen
from flax.training.train_state import TrainState

def main():
    net = linen.Sequential([linen.Dense(12), linen.relu, linen.Dense(4)])
    params = spread(net.init(jax.random.PRNGKey(0), x), "all")
    tx = optax.chain(optax.clip(1), optax.inject_hyperparams(optax.adam)(learning_rate=0.05))
    state = TrainState.create(apply_fn=net.apply, params=params, tx=tx)

    def step(state, rows, targets):
        loss_of = lambda params: jnp.mean((state.apply_fn(params, rows) - targets) ** 2)
        return state.apply_gradients(grads=jax.grad(loss_of)(state.params))

    step = jax.jit(step, donate_argnums=0)
    for epoch in nbcluster.epochs({epochs}, state=state):
        if epoch == 2:
            die_if_armed()
        state = step(state, *spread((x, y), "all"))
    return state

state = main()
out = state.params, state.opt_state, state.apply_fn(state.params, x)
"""
EXPLICIT = """
mesh = jax.make_mesh((jax.device_count(),), ("all",), (jax.sharding.AxisType.Explicit,))
with jax.set_mesh(mesh):
    tx = optax.inject_hyperparams(optax.adam)(learning_rate=0.05)
    weights = jax.random.normal(jax.random.key(0), (6, 4), out_sharding=P("all"))
    train = {{"weights": weights, "optimizer": tx.init(weights)}}
    for epoch in nbcluster.epochs({epochs}, state=train):
        if epoch == 2:
            die_if_armed()
        gradients = jax.grad(lambda w: jnp.mean(jnp.dot(x, w, out_sharding=P()) ** 2))(weights)
        updates, train["optimizer"] = tx.update(gradients, train["optimizer"])
        train["weights"] = weights = weights + updates
out = np.asarray(weights), train
"""
LOOPS = {"explicit": EXPLICIT, "optax": OPTAX, "nnx": NNX_MODEL + NNX, "linen": LINEN}

DISTRIBUTION = """
keras.distribution.initialize()
devices = keras.distribution.list_devices()
rows = 2 if len(devices) == 4 else 1
mesh = keras.distribution.DeviceMesh((rows, len(devices) // rows), ("batch", "model"), devices)
layouts = keras.distribution.LayoutMap(mesh)
layouts[".*wide/kernel"], layouts[".*wide/bias"] = (None, "model"), ("model",)
layouts[".*last/kernel"] = ("model", None)
keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
"""
KERAS_MODEL = """
keras.utils.set_random_seed(0)
model = keras.Sequential([
    keras.Input((6,)), keras.layers.Dense(12, "tanh", name="wide"),
    keras.layers.BatchNormalization(), keras.layers.Dropout(0.2),
    keras.layers.Dense(4, name="last"),
])
model.compile(keras.optimizers.Adam(0.02, global_clipnorm=1), "mse", metrics=["mae"])
"""
FIT = """
fault = keras.callbacks.LambdaCallback(on_epoch_begin=lambda at, logs: at == 2 and die_if_armed())
history = model.fit(
    x[:23], y[:23], batch_size=10, epochs={epochs}, shuffle=False, verbose=0, callbacks=[fault]
).history
out = history, model.get_weights(), [each.numpy() for each in model.optimizer.variables]
"""


def in_one_process(cells, source):
    """In a notebook of its own, which leaves no variable in this one."""
    own = type(cells)(None)
    own.local(SETUP)
    own["armed"] = ""
    own.local(source)
    return own["out"]


def assert_close(found, wanted, tolerance=1e-4):
    import jax

    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=False)
        assert np.shape(ours) == np.shape(theirs)
