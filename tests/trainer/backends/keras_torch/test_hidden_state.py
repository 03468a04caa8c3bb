"""What a step keeps or decides out of plain sight, in the split check and in a recovery."""

import pytest

from nbcluster.protocol.events import Checkpointed
from tests.support import PATIENCE, events_of, notices, wait_until
from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process
from tests.trainer.backends.keras_torch.steps import custom_step, with_layer
from tests.trainer.backends.keras_torch.test_split_check import checking_every_batch

pytestmark = pytest.mark.backends("torch")

OUTSIDE = """
    own, calls = torch.optim.Adam(model.parameters(), 0.01), []
    schedule = torch.optim.lr_scheduler.StepLR(own, 2, 0.5)
    def update(*_):
        own.step(), schedule.step(), calls.append(1)
"""
COUNTS = "out['counts'] = len(calls), schedule.last_epoch"
SGD = "model.own = torch.optim.SGD(model.parameters(), 0.01)"
SPLIT = {
    "a decorated step": custom_step(update="update()", setup=OUTSIDE).replace(
        "    def train_step", "    @torch.enable_grad()\n    def train_step"
    )
    + COUNTS,
    "a static method, behind a partial": custom_step(
        update="self.update()",
        setup=OUTSIDE
        + """
    import functools
    class Helper:
        run = staticmethod(update)
    model.update = functools.partial(lambda helper: helper.run(), Helper)
    """,
    )
    + COUNTS,
    "an optimizer in a class attribute": custom_step(
        update="self.own.step()", setup="Custom.own = torch.optim.Adam(model.parameters(), 0.01)"
    ),
    "a user's module": custom_step(
        update="utils.own.step(); utils.count += 1",
        setup="""
            import types
            utils = types.ModuleType("utils")
            utils.__file__, utils.count = "utils.py", 0
            utils.own = torch.optim.Adam(model.parameters(), 0.01)
        """,
    )
    + "out['count'] = utils.count",
    "a sum under a scaler that overflows": custom_step(
        "(error**2).sum()",
        "self.scaler.step(self.own); self.scaler.update()",
        backward="self.scaler.scale(loss).backward()",
        setup=f"{SGD}; model.scaler = torch.amp.GradScaler('cpu', 2.0**127, backoff_factor=2**-20)",
    ),
    "a branch on a metric": custom_step(
        backward="self.tracker.update_state(loss); loss.backward()",
        update="if float(self.tracker.result()) > 0.3: self.own.step()",
        setup=SGD,
    ),
}
BRANCH = "it decides what to train by a total over the batch, at line"
WHOLE = {
    "a number": (BRANCH, "size = loss.item()\nif size > 0.01: self.own.step()"),
    "a tensor": (BRANCH, "if loss > 1.2: self.own.step()"),
    "noise": (
        "it adds noise to a gradient",
        "for p in self.parameters(): p.grad += torch.randn_like(p)\nself.own.step()",
    ),
}


@pytest.mark.parametrize("case", SPLIT)
def test_it_is_exact_and_still_split(cells, case):
    assert_parity(cells, SPLIT[case])


@pytest.mark.parametrize("case", WHOLE)
def test_an_update_that_would_differ_between_ranks_is_computed_whole(cells, case):
    notice, update = WHOLE[case]
    assert_parity(cells, custom_step(update=update, setup=SGD), notice=notice)


def test_ranks_that_apply_an_optimizer_unequally_stop(cells):
    update = "self.count += 1\nif self.count < 3 or nbcluster.rank(): self.own.step()"
    body = custom_step(update=update, setup=f"import nbcluster; {SGD}; model.count = 0")
    with pytest.raises(Exception, match="applies an optimizer on only some"):
        on_cluster(cells, body).result(PATIENCE)


def test_autocast_has_the_tolerance_of_half_precision(cells):
    body = custom_step().replace(
        "error = self(", "with torch.autocast('cpu', torch.bfloat16): error = self("
    )
    assert_parity(cells, body, tolerance=2e-2)


def test_a_slot_that_is_not_finite_is_checked_again(cells):
    body = custom_step(
        "(error**2).sum()",
        "self.count += 1\nif self.count > 2: self.own.step()",
        backward="(loss * (1 if self.count > 1 else np.inf)).backward()",
        setup=f"{SGD}; model.count = 1",
    )
    body += "out = out['weights']"
    assert_parity(cells, body, notice="A check of its batch 1 found")


def test_a_later_check_that_runs_out_of_memory_changes_nothing(cells):
    call = """
        self.rows.append(len(x))
        if len(x) == 17 and len(self.rows) > 3:
            raise torch.OutOfMemoryError
        return x
    """
    with checking_every_batch(cells):
        assert_parity(cells, with_layer(call, "self.rows = []"))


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
