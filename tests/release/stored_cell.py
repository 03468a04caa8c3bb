"""What the frozen stored runs were made by, under Python 3.11 and Keras 3.16."""

SETUP = """
import keras, numpy as np
x = np.linspace(-1, 1, 128, dtype="float32").reshape(32, 4)
y = x.sum(axis=1)
"""
CELL = """
print("training")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
history = model.fit(x, y, batch_size=8, epochs={}, verbose=0).history
"""

# Of the sharded run, on two ranks under PyTorch 2.13.
SHARDED_CELL = """
import nbcluster, torch
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 3, bias=False))
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
for epoch in nbcluster.epochs({}, state=[model, optimizer]):
    optimizer.zero_grad()
    (model(torch.arange(4.0)[None]) * torch.arange(3.0)).sum().backward()
    optimizer.step()
"""
JAX_CELL = """
import jax, nbcluster, numpy as np
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
weights, key = jax.device_put(np.arange(12.0).reshape(4, 3), rows), jax.random.key(0)
for epoch in nbcluster.epochs({}, state=[weights, key]):
    weights, key = 2 * weights, jax.random.fold_in(key, epoch)
"""
