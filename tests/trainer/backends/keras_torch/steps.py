"""Programs with a `train_step` of their own."""

from textwrap import dedent, indent

APPLY = """
with torch.no_grad():
    self.optimizer.apply([v.value.grad for v in self.trainable_weights], self.trainable_weights)
"""


def custom_step(loss="(error**2).mean()", update=APPLY, *, backward="loss.backward()", setup=""):
    return f"""
import torch
class Custom(keras.Sequential):
    def train_step(self, data):
        x, y = data
        self.zero_grad()
        error = self(x, training=True) - y
        loss = {loss}
        {backward}
{indent(dedent(update), 8 * " ")}
        self.tracker.update_state(loss)
        return {{"tracked": self.tracker.result(), "raw": loss, "number": loss.item()}}
model = Custom([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(2)])
model.tracker = keras.metrics.Mean(name="tracked")
model.compile(keras.optimizers.SGD(0.02))
{dedent(setup)}
out = fit(model, x, target, batch_size=25)
"""


def with_layer(call, build="pass", *, optimizer='"sgd"'):
    return f"""
import torch
class Own(layers.Layer):
    def build(self, shape):
{indent(dedent(build), 8 * " ")}
    def compute_output_shape(self, shape):
        return shape
    def call(self, x):
{indent(dedent(call), 8 * " ")}
model = keras.Sequential([keras.Input((6,)), layers.Dense(6), Own(), layers.Dense(2)])
model.compile({optimizer}, "mse")
out = fit(model, x[:100], target[:100], batch_size=25)
"""
