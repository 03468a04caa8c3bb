"""The options of Lightning and Trainer for FSDP, on CPUs."""

import shutil

import pytest

import nbcluster
from tests.client.stored.cells import finish, result
from tests.support import in_ci, notices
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
        if self.device_mesh and not hasattr(self.net, "reshard"):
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
SAVE_LLAMA = """
torch.manual_seed(0)
transformers.LlamaForCausalLM(transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=20, num_hidden_layers=1, num_attention_heads=2,
    pad_token_id=0, bos_token_id=0, eos_token_id=0, tie_word_embeddings=True,
)).save_pretrained("pretrained")
"""
TRAINER = """
ranks = nbcluster.world_size()
layout = {{"distributed_config": {{"fsdp_size": ranks}}}} if ranks > 1 else {{}}
model = transformers.AutoModelForCausalLM.from_pretrained("pretrained", **layout)
assert not layout or type(model.lm_head.weight).__name__ == "DTensor"
{adapt}
options = arguments(batch=6, num_train_epochs={epochs}, lr_scheduler_type="constant")
options.max_grad_norm = 0.3
trainer = Trainer(model, options, collate, data, callbacks=[At({{5: die_if_armed}})])
trainer.train()
trainer.save_model("tuned")
"""
ADAPTERS = {
    "every weight": "",
    "LoRA": """
import peft
torch.manual_seed(1)
model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
""",
}


def weights(values):
    return libraries.weights(values["model"])


@pytest.mark.wide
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
@pytest.mark.filterwarnings("ignore")
def test_all_of_lightnings_training_step_draws_apart_and_validation_draws_alike(cells):
    cells.local(LIGHTNING)
    cells.remote("""
    class Noisy(Regression):
        def training_step(self, batch, index):
            self.noise = torch.rand(3 + nbcluster.rank())[0]
            return super().training_step(batch, index)
        def validation_step(self, batch, index):
            self.validated = self.net.train()(batch[0])
    fit(model := Noisy(0.5), 1)
    noise, validated, after = zip(*gathered((model.noise, model.validated, torch.rand(()))))
    """)
    assert cells["noise"][0] != cells["noise"][1]
    assert_close(*cells["validated"], 0)
    assert_close(*cells["after"], 0)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore")
def test_lightning_validates_a_sharded_model_after_fit(cells):
    cells.local(LIGHTNING)
    source = """
    fit(model := Regression(), 1)
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 24)
    losses = model.trainer.validate(model, loader, verbose=False)
    """
    cells.local(source)
    expected = cells.pop("losses")
    cells.remote(source)
    assert_close(cells["losses"], expected)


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("adapter", in_ci(ADAPTERS, "every weight"))
def test_trainer_on_a_model_that_is_sharded_as_it_loads(cells, adapter):
    cells.local(libraries.LANGUAGE + SAVE_LLAMA)
    source = TRAINER.format(epochs=2, adapt=ADAPTERS[adapter])
    cells.local(source)
    expected, library = weights(cells), cells["transformers"]
    shutil.rmtree("tuned")
    assert "differ between the ranks" not in notices(cells.remote(source))
    assert_close(weights(cells), expected)
    assert_plain(model := cells["model"])
    assert model.generate(cells["torch"].tensor([[1, 2]]), max_new_tokens=2).shape[1] > 2
    model.save_pretrained("again")
    saved = [library.AutoModelForCausalLM.from_pretrained(name) for name in ("tuned", "again")]
    assert_close(saved[0].state_dict(), saved[1].state_dict(), 0)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore")
def test_trainer_recovers_within_an_epoch_and_resumes_on_other_workers(cells, armed):
    """On three ranks the tied embedding has a short shard, which FSDP pads."""
    cells.local(libraries.LANGUAGE + SAVE_LLAMA)
    libraries.recover(cells, TRAINER.format(epochs=2, adapt=""), armed)

    cells.local(source := TRAINER.format(epochs=3, adapt=""))
    expected = weights(cells)
    finish(cells, TRAINER.format(epochs=1, adapt=""), name="llama")
    assert_close(weights(result(finish(cells, source, resume="llama", workers=3))), expected)
