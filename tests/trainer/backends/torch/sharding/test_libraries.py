"""The options of Lightning and Trainer for FSDP, on CPUs."""

import pytest

import nbcluster
from tests.client.stored.cells import finish, result
from tests.support import notices
from tests.trainer.backends.torch import libraries
from tests.trainer.backends.torch.sharding.cells import assert_close, assert_plain

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

LIGHTNING = """
import lightning as L
from lightning.pytorch.strategies import ModelParallelStrategy

class Regression(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net(dropout)
    def configure_model(self):
        if self.device_mesh:
            shard(self.net, mesh=self.device_mesh["data_parallel"])
    def training_step(self, batch, index):
        if self.global_step == 4:
            die_if_armed()
        self.log("loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
        return loss
    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

def fit(model, epochs, **options):
    ranks = nbcluster.world_size()
    if dist.is_initialized():
        options["strategy"] = ModelParallelStrategy(ranks, tensor_parallel_size=1)
    # The last batch has one row.
    data = TensorDataset(x[:13], x[:13].sum(1, keepdim=True))
    L.Trainer(
        max_epochs=epochs, logger=False, enable_progress_bar=False, enable_model_summary=False,
        **{"enable_checkpointing": False} | options,
    ).fit(model, DataLoader(data, 6 // ranks), DataLoader(data, 13))
"""


def weights(values):
    return libraries.weights(values["model"])


@pytest.mark.filterwarnings("ignore")
def test_lightnings_model_parallel_strategy_is_exact_and_comes_back_plain(cells):
    cells.local(LIGHTNING)
    source = "fit(model := Regression(), 2, enable_checkpointing=True)"
    cells.local(source)
    expected = weights(cells)
    cells.remote(source)
    assert_close(weights(cells), expected)
    assert_plain(cells["model"])


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore")
def test_lightning_recovers_within_an_epoch_and_resumes_on_other_workers(cells, armed):
    cells.local(LIGHTNING)
    libraries.recover(cells, "fit(model := Regression(0.2), 2)", armed)

    source = "fit(model := Regression(), {})"
    cells.local(source.format(3))
    expected = weights(cells)
    finish(cells, source.format(1), name="lit")
    assert_close(
        weights(result(finish(cells, source.format(3), resume="lit", workers=3))), expected
    )


@pytest.mark.wide
def test_lightnings_fsdp_strategy_names_what_runs_on_cpus(cells):
    with pytest.raises(nbcluster.RemoteError, match="On CPUs, use ModelParallelStrategy"):
        cells.remote("import lightning as L; L.Trainer(strategy='fsdp')")


@pytest.mark.wide
def test_trainers_fsdp_option_says_that_it_does_not_shard_on_cpus(cells):
    cells.local(libraries.LANGUAGE)
    source = """
    options = {"fsdp": True} if dist.is_initialized() else {}
    Trainer(model := build(), arguments(**options), collate, data).train();
    """
    run = libraries.compare(cells, source)
    assert "each rank holds the whole model" in notices(run)
    assert "whole model" not in notices(cells.remote(source.replace('{"fsdp": True}', "{}")))
