"""The panel and the extension in real JupyterLab, during real runs on two workers.

The tests share one server, one browser, one kernel and its warm trainers.
"""

import re

from playwright.sync_api import Locator

from tests.support.browser import Notebook, click, expect_state

STEPS = 10
SETUP = f"""\
%load_ext nbcluster
%cluster connect -n 2
import time
import keras, nbcluster, numpy as np
x = np.random.default_rng(0).normal(size=({STEPS} * 8, 4)).astype("float32")
y = x.sum(axis=1, keepdims=True)

def train(epochs, rate=0.01):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.02))
    return model, model.fit(x, y, batch_size=8, epochs=epochs, verbose=0, callbacks=[slow])
"""
ENDLESS = "model, history = train(10_000)"
# For a kernel that has not imported a framework.
LOOP = "for epoch in nbcluster.epochs(10_000):\n    pass"
REPORT = "print(f'{len(history.epoch)} epochs, {int(model.optimizer.iterations)} steps')"


def pause(panel: Locator, controls: Locator | None = None) -> int:
    """Returns the steps that the panel then shows as done."""
    click(controls or panel, "Pause")
    expect_state(panel, "paused")
    summary = panel.locator(".nbc-summary").inner_text()
    epoch, step = re.match(r"epoch (\d+)/\S+ (?:done|· step (\d+))", summary).groups()
    return (int(epoch) - 1) * STEPS + int(step or STEPS)


def assert_held_at(notebook: Notebook, shown: int) -> None:
    assert notebook.evaluate("int(model.optimizer.iterations)") == shown
