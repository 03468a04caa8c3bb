"""PyTorch's generator, and what a model holds of PyTorch's, on their way there and back."""

import pytest

from tests.support.parity import PRELUDE, assert_close, assert_parity

pytestmark = pytest.mark.backends("torch")


def test_the_generator_moves_as_in_one_process(cells):
    body = """
        import torch
        rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
        loader = torch.utils.data.DataLoader(rows, 20, shuffle=True)
        model = classifier()
        out = [fit(model, x, y), fit(model, loader, validation_data=(x, y))]
        out += [model.predict(x, verbose=0), torch.nn.Linear(2, 2).weight.tolist()]
    """
    assert_parity(cells, body)


HOLDER = """
import torch
class Holder(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.SyncBatchNorm(4))
        self.head = layers.Dense(2)
        self(x[:2])
        self.own = torch.optim.Adam(self.parameters(), 0.01, eps=1e-3)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.own, 3, 0.5)
    def call(self, x):
        return self.head(self.body(x))
    def train_step(self, data):
        self.zero_grad()
        loss = ((self(data[0]) - data[1]) ** 2).mean()
        loss.backward()
        self.own.step()
        self.schedule.step()
        return {"loss": loss}
model = Holder()
model.compile()
def state():
    return [each.detach().numpy().copy() for each in (*model.parameters(), *model.buffers())]
"""


def test_modules_and_torch_optim_travel_in_place(cells):
    train = "model.fit(x[:100], target[:100], batch_size=25, shuffle=False, verbose=0)"
    cells.local(PRELUDE + HOLDER + f"{train}\n" * 3)
    wanted = cells["state"]()
    cells.local(PRELUDE + HOLDER + train)
    model = cells["model"]
    weight = model.body.module[0].weight
    cells.remote(train)
    assert cells["model"] is model
    assert model.body.module[0].weight is weight is model.body.weights[0].value
    assert weight in model.own.state
    cells.local(train)
    assert_close(cells["state"](), wanted)
