"""Steps, losses and layers of the user's that split by sample."""

import pytest

from tests.support import notices
from tests.support.parity import assert_parity, on_cluster
from tests.trainer.backends.keras_torch.steps import APPLY, custom_step, with_layer

pytestmark = pytest.mark.backends("torch")

GAN = """
    import torch
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker, self.judge, self.built = network(6, None), network(1, None), True
            self.for_maker, self.for_judge = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)
            self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)
        def learn(self, optimizer, part, loss):
            weights = part.trainable_weights
            optimizer.apply_gradients(
                zip(torch.autograd.grad(loss, [w.value for w in weights]), weights)
            )
            return loss
        def train_step(self, real):
            noise, ones = torch.sin(9 * real), torch.ones_like(real[:, :1])
            both = torch.cat([real, self.maker(noise).detach()]).requires_grad_()
            scores = self.judge(both)
            (slopes,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
            loss = self.entropy(torch.cat([ones, 0 * ones]), scores) + slopes.square().mean()
            judged = self.learn(self.for_judge, self.judge, loss)
            loss = self.entropy(ones, self.judge(self.maker(noise)))
            return {"judge": judged, "maker": self.learn(self.for_maker, self.maker, loss)}
    model = Gan()
    model.compile()
    out = fit(model, x, batch_size=25)
"""
CASES = {
    "a sum, clipped by hand": custom_step(
        "(error**2).sum()", "torch.nn.utils.clip_grad_norm_(self.parameters(), 5.0)" + APPLY
    ),
    "torch.optim with a scheduler, and a count of the steps": custom_step(
        update="self.own.step(); self.schedule.step(); self.count += 1; self.seen.append(1)",
        setup="""
            model.own, model.count, model.seen = torch.optim.Adam(model.parameters(), 0.01), 0, []
            model.schedule = torch.optim.lr_scheduler.StepLR(model.own, 2, 0.5)
        """,
    )
    + "out['counts'] = model.count, len(model.seen), model.schedule.last_epoch",
    "gradients that add up over batches of different sizes": custom_step(
        update="""
            self.count += 1
            if self.count % 3 == 0:
                self.own.step()
                self.own.zero_grad()
        """,
        setup="model.own, model.count = torch.optim.SGD(model.parameters(), 0.1), 0",
    ).replace("self.zero_grad()", ""),
    "an update by hand": custom_step(
        update="for v in self.trainable_weights: v.assign_sub(0.1 * v.value.grad)"
    ),
    "a metric's result inside the step": custom_step(
        backward="self.tracker.update_state(loss); (loss / float(self.tracker.result())).backward()"
    ),
    "two optimizers and a gradient penalty": GAN,
    "Dice": """
        model = network(2, "sigmoid")
        model.compile(keras.optimizers.SGD(1.0), "dice")
        out = fit(model, x, (target > 0).astype("float32"), validation_split=0.2)
    """,
    "a contrastive loss": """
        def contrastive(y_true, y_pred):
            scores = ops.matmul(y_pred, ops.transpose(y_true))
            return ops.sparse_categorical_crossentropy(ops.arange(len(scores)), scores, True)
        model = network(2, None, kernel_regularizer="l2")
        model.compile(keras.optimizers.SGD(0.3), contrastive)
        out = fit(model, x, target, batch_size=25)
    """,
    "a loss over the rows that a later batch pads": """
        target[45:50], target[60:63] = -1, -1
        def loss(y, guess):
            keep = (y != -1).float()
            return (keep * (y - guess) ** 2).sum() / keep.sum().clamp(min=1)
        model = network(2, None)
        model.compile(keras.optimizers.SGD(0.1), loss)
        out = fit(model, x[:100], target[:100], epochs=1)
    """,
    "a mean over the rows that pass a test": """
        target[45:50], target[60:63] = -1, -1
        model = network(2, None)
        model.compile("sgd", lambda y, guess: ((y - guess)[y != -1] ** 2).mean())
        out = fit(model, x[:100], target[:100], epochs=1)
    """,
    "add_loss of a sum": with_layer("self.add_loss(0.01 * x.abs().sum()); return x"),
    "a weight that only one rank's rows use": with_layer(
        """
        if not (chosen := x[:, 0] > 2).any():
            return x
        return torch.where(chosen[:, None], x * self.scale.value, x)
        """,
        "self.scale = self.add_weight((6,), 'ones')",
        optimizer="keras.optimizers.SGD(0.1, momentum=0.5)",
    ),
    "PyTorch's modules, and a DataLoader's labels": """
        import torch
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.body = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.LayerNorm(4))
            def call(self, x):
                return self.body(x)
            def compute_loss(self, x, y, y_pred, sample_weight=None):
                self.modes.add(self.training)
                return torch.nn.functional.cross_entropy(y_pred, y.long() if y.is_meta else y)
        rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y).long())
        model = Net()
        model.modes = set()
        model.compile("sgd")
        model.eval()
        out = fit(model, torch.utils.data.DataLoader(rows, 25))
        out["modes"] = sorted(model.modes), model.training
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_exact_and_still_split(cells, case):
    assert_parity(cells, CASES[case])


def test_three_workers(cells):
    assert_parity(cells, GAN, workers=3)


def test_a_backward_pass_that_only_some_steps_take_is_found(cells):
    rare = """
        self.count += 1
        if self.count % 3 == 0:
            (self(x) ** 2).sum().backward()
    """
    body = custom_step(update=rare, setup="model.count = 0")
    body += "out = [keras.ops.convert_to_numpy(v.value.grad) for v in model.trainable_weights]"
    body = body.replace("x, target, batch_size=25", "x[:75], target[:75], batch_size=25")
    run = assert_parity(cells, body, notice="its batches from number 3 may have given")
    assert "computes each whole batch" not in notices(run)


def test_noise_differs_between_ranks_and_leaves_their_generators_equal(cells):
    body = """
        import random, torch
        draws = []
        class Noisy(layers.Layer):
            def __init__(self):
                super().__init__()
                self.seeded, self.plain = layers.Dropout(0.5, seed=1), layers.Dropout(0.5)
            def compute_output_shape(self, shape):
                return shape
            def call(self, x):
                if x.is_meta:
                    return x
                ones = torch.ones(40)
                noise = [self.seeded(ones, training=True), self.plain(ones, training=True)]
                draws.append([each.tolist() for each in (*noise, keras.random.normal((3,)))])
                return x + torch.randn_like(x) * np.random.rand()
        stack = [layers.Dense(8), Noisy(), layers.GaussianNoise(1), layers.Dense(2)]
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile("adam", "mse")
        model.fit(x[:2], target[:2], epochs=0)
        draws.clear()
        fit(model, x[:43], target[:43], epochs=1)
        print(*draws[0], sep="\\n")
        print(torch.rand(2), keras.random.normal((2,)), random.random(), np.random.rand())
        print([variable.numpy().tolist() for variable in model.variables])
        out = len(draws)
    """
    run = on_cluster(cells, body)
    assert run.result()["out"] == 3
    same = [a == b for a, b in zip(*(run.logs(rank).splitlines() for rank in (0, 1)), strict=True)]
    assert notices(run) == ""
    assert same == [False, False, False, True, True]
