"""Steps that do not split by sample, and checks of later batches."""

import contextlib

import pytest

from tests.support import notices
from tests.support.parity import assert_close, assert_parity, on_cluster
from tests.trainer.backends.keras_torch.steps import custom_step, with_layer

pytestmark = pytest.mark.backends("torch")

LATE_PADDING = "target[45:50], target[60:63] = -1, -1"
DIVIDES = "it divides by a total over the batch at line"
WHOLE = {
    "a spread": ("its gradient depends on several samples", custom_step("error.std()")),
    "late padding": (
        "`loss = (error**2 * (y != -1)).sum() / (y != -1).sum()`",
        custom_step("(error**2 * (y != -1)).sum() / (y != -1).sum()", setup=LATE_PADDING),
    ),
    "a total that has become a number": (
        DIVIDES,
        custom_step("(error**2).sum() / max((y != -1).sum().item(), 1)", setup=LATE_PADDING),
    ),
    "an ignored label": (
        DIVIDES,
        custom_step(
            "torch.nn.functional.cross_entropy(error, (y[:, 0] == -1).long(), ignore_index=1)",
            setup=LATE_PADDING,
        ),
    ),
    "a variable": (
        "/peak from the batch",
        with_layer(
            "self.peak.assign(ops.maximum(self.peak, ops.max(x))); return x",
            "self.peak = self.add_weight((), 'zeros', trainable=False, name='peak')",
        ),
    ),
    "an attribute": (
        "it updates the variable center",
        with_layer(
            "if not x.is_meta: self.center = 0.9 * self.center + x.detach().mean(0)\nreturn x",
            "self.center = torch.zeros(6)",
        )
        + "out['center'] = model.layers[1].center.numpy()",
    ),
    "a fixed batch size": (
        "`return x + ops.ones((25, 6))`",
        with_layer("return x + ops.ones((25, 6))"),
    ),
    "a failure on one rank's rows": (
        "it fails on a smaller batch",
        with_layer("assert len(x) % 2; return x"),
    ),
    "a gradient of a gradient": (
        "create_graph=True",
        custom_step(
            backward="weights = list(self.parameters()); "
            "slopes = torch.autograd.grad(loss, weights, create_graph=True); "
            "(loss + sum(each.square().sum() for each in slopes)).backward()"
        ),
    ),
    "a weight that is no Parameter": (
        "that an optimizer trains",
        custom_step(
            "((error - self.shift) ** 2).mean()",
            "self.own.step(); self.own.zero_grad()",
            setup="""
                model.shift = torch.zeros(2, requires_grad=True)
                model.own = torch.optim.SGD([model.shift], 0.1)
            """,
        ),
    ),
    "a second input": (
        "it may draw from an iterator",
        custom_step("(error**2).mean() * next(scales)", setup="scales = iter(range(99))"),
    ),
}


@contextlib.contextmanager
def checking_every_batch(cells):
    share = "import keras, nbcluster.trainer.keras.rechecks as r; r.SHARE = {}; del r"
    cells.remote(share.format(1e9))
    try:
        yield
    finally:
        cells.remote(share.format(0.01))


@pytest.mark.parametrize("case", WHOLE)
def test_what_does_not_split_is_computed_whole_and_named(cells, case):
    notice, body = WHOLE[case]
    assert "computes each whole batch" in notices(assert_parity(cells, body, notice=notice))


def test_a_difference_that_is_found_late_is_corrected_from_there(cells):
    body = """
        class Tame(layers.Layer):
            def call(self, x):
                return x - ops.relu(ops.mean(x) - 5)
        x[40:] += np.arange(61, dtype="float32")[:, None] % 20 * 2
        model = keras.Sequential([keras.Input((6,)), Tame(), layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(x[:100], target[:100], batch_size=20, shuffle=False, verbose=0)
        model.optimizer.learning_rate = 1e-3
        out = fit(model, x[:100], target[:100], epochs=1)
    """
    with checking_every_batch(cells):
        run = assert_parity(cells, body, notice="A check of its batch 3 found")
    assert "`return x - ops.relu(ops.mean(x) - 5)`" in notices(run)


def test_later_checks_change_nothing_and_raise_no_false_alarm(cells):
    body = """
        import torch
        noise = [layers.Dropout(0.5), layers.GaussianNoise(0.1)]
        norms = [layers.BatchNormalization(), layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8))]
        stack = [layers.Dense(8), *norms, *noise, layers.Dense(2)]
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile("adam", "mse", metrics=["mae"])
        out = fit(model, x[:80], target[:80], validation_data=(x, target))
        out["buffers"] = [buffer.numpy() for buffer in norms[1].module.buffers()]
        out["next"] = float(torch.rand(()))
    """
    with checking_every_batch(cells):
        checked = cells.finish(on_cluster(cells, body, seed=1))
    unchecked = cells.finish(on_cluster(cells, body, seed=1))
    assert_close(checked.result()["out"], unchecked.result()["out"], tolerance=0)
    (notice,) = notices(checked).splitlines()
    assert notice.startswith("BatchNormalization uses")
