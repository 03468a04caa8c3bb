"""Lightning, against the same cell in one process."""

import pytest

import nbcluster
from tests.client.stored.cells import finish, modules_named_in, result
from tests.support import in_ci, notices
from tests.trainer.backends.torch.conftest import IMPORTS
from tests.trainer.backends.torch.libraries import HELPERS, assert_close, compare, recover, weights

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

SETUP = """
import lightning as L, torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

class Tagger(L.LightningModule):
    '''Rows have different numbers of labels.'''
    def __init__(self, dropout=0.0, actions=None, reduction="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 9), nn.Dropout(dropout), nn.Tanh(), nn.Linear(9, 3))
        self.unused = nn.Linear(1, 1)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100)
        self.actions, self.reduction, self.seen, self.steps = actions or {}, reduction, [], []
    def forward(self, x):
        return self.net(x).transpose(1, 2)
    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], reduction=self.reduction)
    def training_step(self, batch, index):
        self.actions.get(self.global_step, lambda: None)()
        self.steps.append(self.global_step)
        self.log("train_loss", loss := self.loss(batch), on_epoch=True)
        self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss
    def validation_step(self, batch, index):
        self.seen.append(len(batch[0]))
        self.accuracy(self(batch[0]), batch[1])
        self.log("val_loss", self.loss(batch), batch_size=int((batch[1] >= 0).sum()))
        self.log("val_accuracy", self.accuracy)
        self.log("val_rows", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
    def on_validation_epoch_end(self):
        self.log("val_seen", float(sum(self.seen)))
        self.seen.clear()
    def predict_step(self, batch, index):
        return self(batch[0])
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}

def make(count):
    numbers = torch.Generator().manual_seed(count)
    y = torch.randint(3, (count, 5), generator=numbers)
    y[:, 1:][torch.rand(count, 4, generator=numbers) < 0.5] = -100
    return TensorDataset(torch.randn(count, 5, 4, generator=numbers), y)

def loaders(batch=4, kind=TensorDataset, **more):
    '''`batch` is the global one.'''
    size = batch // nbcluster.world_size()
    train = DataLoader(kind(*make(21).tensors), size, **{"shuffle": True} | more)
    return train, DataLoader(make(7), 3)

QUIET = dict.fromkeys(
    ("enable_progress_bar", "enable_model_summary", "logger", "enable_checkpointing"), False
)
"""


@pytest.fixture
def cells(cells, armed):
    cells.local(HELPERS)
    cells.local(SETUP)
    cells["armed"] = str(armed)
    return cells


def fit(trainer="max_epochs=3", model="Tagger()", data="loaders()", setup=""):
    return f"""{setup}
model = {model}
trainer = L.Trainer(**QUIET | dict({trainer}))
trainer.fit(model, *{data})
metrics = {{k: v.item() for k, v in trainer.callback_metrics.items()}}
predicted = trainer.predict(model, loaders()[1])
"""


MANUAL = """
class Manual(Tagger):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)
"""
MASKED = """
class Masked(Tagger):
    def loss(self, batch):
        each = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return each.sum() / (batch[1] >= 0).sum() + 0.01 * self.net[0].weight.square().sum()
"""
OLD_NAME = """
import pytorch_lightning as L
class Old(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 1)
    def training_step(self, batch, index):
        return {"loss": nn.functional.mse_loss(self.net(batch[0]), batch[0][..., :1])}
    def predict_step(self, batch, index):
        return self.net(batch[0])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)
"""
AWKWARD = """
class Awkward(Tagger):
    '''It sums its loss, unfreezes a layer, and draws numbers in validation.'''
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        L.seed_everything(3, verbose=False)
        torch.rand(1)
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)
    def training_step(self, batch, index):
        each = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
        labels = int((batch[1] >= 0).sum())
        self.log("each", each.sum() / labels, on_step=False, on_epoch=True, batch_size=labels)
        return 0.1 * each.sum() + 0.01 * self(batch[0]).square().sum()
    def validation_step(self, batch, index):
        self.log("val_loss", torch.rand(()))
"""
TWICE = """
both = L.pytorch.utilities.CombinedLoader([loaders()[0]])
class Listed(Tagger):
    def training_step(self, batch, index):
        return self.loss(batch[0])
L.Trainer(**QUIET, max_epochs=1).fit(first := Listed(), both, loaders()[1])
"""
CASES = {
    "awkward": fit(model="Awkward()", setup=AWKWARD),
    "loader used twice": fit(model="first", data="(both, loaders()[1])", setup=TWICE),
    "accumulated": fit("max_epochs=3, accumulate_grad_batches=4, devices=1"),
    "by steps": fit("max_steps=8, val_check_interval=2", data="loaders(6, shuffle=False)"),
    "stopped early": fit(
        "max_epochs=9, strategy='ddp_notebook_find_unused_parameters_true' if nbcluster."
        "world_size() > 1 else 'auto', callbacks=[EarlyStopping('val_loss', patience=1)]"
    ),
    "summed": fit("max_epochs=1", "Tagger(reduction='sum')"),
    "masked": fit(model="Masked()", setup=MASKED),
    "manual": fit(model="Manual()", setup=MANUAL),
    "loader processes": fit(data="loaders(num_workers=1)"),
    "old name": fit(model="Old()", data="loaders()[:1]", setup=OLD_NAME),
}


@pytest.mark.parametrize("case", in_ci(CASES, "accumulated", "awkward"))
def test_it_trains_evaluates_and_predicts_as_one_process(cells, case):
    run = compare(cells, CASES[case], "metrics", "predicted")
    assert notices(run) == ""
    if case == "accumulated":
        assert len(run.scalars["train/batch_loss"]) == 6
        assert run.scalars["validation/epoch_loss"][-1] == (2, cells["metrics"]["val_loss"])
        assert run.scalars["train/epoch_rows"] == [(0, 21), (1, 21), (2, 21)]


NOISY = """
class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y
"""
LOSSES = {
    "within an epoch": (9, "max_epochs=3", "kind=Noisy", "at step 3 of epoch 2"),
    "between epochs": (6, "max_epochs=3", "kind=Noisy", "after epoch 1"),
    "in the first": (4, "max_steps=15, val_check_interval=3", "", "at step 4 of epoch 1"),
    "accumulating": (4, "max_epochs=3, accumulate_grad_batches=2", "", "at step 1 of epoch 2"),
    "with processes": (9, "max_epochs=3", "kind=Noisy, num_workers=1", "at step 3 of epoch 2"),
}


@pytest.mark.parametrize("case", in_ci(LOSSES, "within an epoch"))
def test_a_run_that_loses_a_trainer_ends_bit_for_bit_the_same(cells, armed, case):
    step, trainer, data, where = LOSSES[case]
    trainer += ", enable_checkpointing=True, callbacks=[best]"
    setup = NOISY + "best = ModelCheckpoint('saved', monitor='val_loss')"
    source = fit(trainer, f"Tagger(0.2, {{{step}: die_if_armed}})", f"loaders({data})", setup)
    source += "steps, score = model.steps, best.best_model_score"
    run = recover(cells, source, armed, "metrics", "steps", "score")
    assert where in notices(run)
    assert notices(run).splitlines()[1:] == []


@pytest.mark.wide
def test_a_fit_from_a_checkpoint_of_its_own_recovers(cells, armed):
    source = """
        first = L.Trainer(**QUIET, max_epochs=1)
        first.fit(Tagger(), *loaders())
        first.save_checkpoint("first.ckpt")
        trainer = L.Trainer(**QUIET, max_epochs=4, reload_dataloaders_every_n_epochs=2)
        model = Tagger(0.2, {15: die_if_armed})
        trainer.fit(model, *loaders(), ckpt_path="first.ckpt")
    """
    recover(cells, source, armed)


@pytest.mark.wide
def test_validation_by_the_clock_is_agreed_and_rates_that_differ_are_refused(cells):
    cells.remote(
        fit("max_epochs=3, val_check_interval={'milliseconds': 20}", "Manual()", setup=MANUAL)
    )
    cells.local(
        "def part(model): model.trainer.optimizers[0].param_groups[0]['lr'] = nbcluster.rank()"
    )
    with pytest.raises(nbcluster.RemoteError, match="learning rates have come to differ"):
        cells.remote(fit(model="Tagger(actions={1: lambda: part(model)})"))


@pytest.mark.usefixtures("every_epoch")
def test_it_is_steered_stopped_resumed_and_forked(cells):
    cells.local("def slow(model): model.trainer.optimizers[0].param_groups[0]['lr'] = 0.01")
    cells.local(fit(model="Tagger(actions={6: lambda: slow(model)})"))
    expected = weights(cells["model"])

    actions = "{5: lambda: control('Set(3, 0.01)'), 8: lambda: control('Stop()')}"
    source = fit("max_epochs=2", model=f"Tagger(actions={actions})")
    stopped = finish(cells, source, name="steered")
    assert (stopped.state, cells["trainer"].global_step) == ("stopped", 9)
    finish(cells, source, resume="steered")
    assert_close(weights(cells["model"]), expected)

    parent = finish(cells, fit("max_epochs=2"), name="parent")
    assert modules_named_in(parent.logdir) == set()
    fork = parent.fork(1, epochs=3, learning_rate=0.01)
    assert_close(weights(result(fork)["model"]), expected)


@pytest.mark.wide
def test_a_cell_with_all_defaults_runs_quietly_in_a_kernel(kernel):
    kernel.run(IMPORTS + SETUP)
    reply = kernel.run("""
        %%cluster -n 2
        trainer = L.Trainer(max_epochs=2)
        trainer.fit(model := Tagger(), *loaders())
    """)
    print(reply.stdout, reply.stderr)
    assert "nbcluster:" not in reply.stderr
    assert "find_unused_parameters" not in reply.stderr
    assert kernel.value("(trainer.global_step, trainer.world_size)") == (12, 1)


def test_a_trainer_goes_to_the_workers_and_back_with_its_files(cells, folder):
    cells.local(fit())
    expected = weights(cells["model"]), cells["metrics"]["val_loss"]
    (folder / "lightning_logs" / "version_0").mkdir(parents=True)
    cells.local("model, trainer = Tagger(), L.Trainer(max_epochs=3)")
    run = cells.remote("trainer.fit(model, *loaders())")
    assert notices(run) == ""
    best = cells["trainer"].checkpoint_callback.best_model_path
    assert best == "lightning_logs/version_1/checkpoints/epoch=2-step=18.ckpt"
    validate = "loss = trainer.validate(dataloaders=loaders()[1], ckpt_path='best')[0]['val_loss']"
    for execute in (cells.local, cells.remote):
        execute(validate)
        assert_close((weights(cells["model"]), cells.pop("loss")), expected)
