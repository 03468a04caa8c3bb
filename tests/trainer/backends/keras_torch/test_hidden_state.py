"""What a step keeps out of plain sight, in a recovery."""

import pytest

from nbcluster.protocol.events import Checkpointed
from tests.support import PATIENCE, events_of, notices, wait_until
from tests.support.parity import assert_close, on_cluster, on_one_process

pytestmark = pytest.mark.backends("torch")

KEEPER = """
    import nbcluster, os, pathlib, signal, time, torch
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
        def forward(self, x):
            self.calls += not x.is_meta
            return x * (1 + self.calls / 20)
    class Flipper(layers.Layer):
        def build(self, shape):
            self._calls = 0
        def call(self, x):
            self._calls += not x.is_meta
            return x + self._calls / 20
    class Keeper(keras.Sequential):
        def train_step(self, data):
            loss = ((self(data[0]) - data[1]) ** 2).mean()
            loss.backward()
            weight, self.count = self.weights[0].value.detach(), self.count + 1
            self.mean = weight.clone() if self.mean is None else 0.9 * self.mean + 0.1 * weight
            if self.count % 5 == 0:
                self.own[0].step(), self.own[0].zero_grad(), self.schedules["own"].step()
            return {"loss": loss}
    def die(epoch, logs):
        while epoch == 3 and nbcluster.rank() == 1 and armed.exists():
            if armed.read_text():
                armed.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)
    stack = [layers.Dense(4), layers.TorchModuleWrapper(Counter()), Flipper(), layers.Dense(2)]
    model = Keeper([keras.Input((6,)), *stack])
    model.count, model.mean = 0, None
    model.own = [torch.optim.Adam(model.parameters(), 0.01)]
    model.schedules = {"own": torch.optim.lr_scheduler.ExponentialLR(model.own[0], 0.5)}
    model.compile()
    armed = pathlib.Path(ARMED)
    dying = keras.callbacks.LambdaCallback(on_epoch_begin=die)
    out = fit(model, x[:80], target[:80], epochs=5, callbacks=[dying])
    out["mean"] = model.mean.numpy()
"""


@pytest.mark.wide
def test_a_recovery_puts_back_all_that_a_step_keeps(cells, every_epoch, tmp_path):
    armed = tmp_path / "armed"
    body = KEEPER.replace("ARMED", repr(str(armed)))
    wanted = on_one_process(body)
    armed.touch()
    run = on_cluster(cells, body)
    wait_until(lambda: any(x.position.epochs_done >= 2 for x in events_of(run, Checkpointed)))
    armed.write_text("now")
    assert_close(run.result(3 * PATIENCE)["out"], wanted)
    (notice,) = notices(run).splitlines()
    assert "Rank 1 was lost" in notice
    assert "after epoch" in notice
