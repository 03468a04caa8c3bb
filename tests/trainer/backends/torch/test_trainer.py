"""The Trainer of transformers, against the same cell in one process."""

import json

import pytest

import nbcluster
from nbcluster.protocol.events import Progress, Refused
from tests.client.stored.cells import finish, modules_named_in, result
from tests.support import events_of, in_ci, notices, wait_until
from tests.trainer.backends.torch.conftest import IMPORTS
from tests.trainer.backends.torch.libraries import (
    HELPERS,
    LANGUAGE,
    assert_close,
    compare,
    recover,
    weights,
)

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


@pytest.fixture
def cells(cells, armed):
    cells.local(HELPERS + LANGUAGE)
    cells["armed"] = str(armed)
    return cells


TRAIN = """
{setup}
trainer = {trainer}(model, args, collate, data, held_out)
before = trainer.evaluate()["eval_loss"]
loss = trainer.train().training_loss
logged = [log.get("loss", log.get("eval_loss", 0)) for log in trainer.state.log_history]
predicted = trainer.predict(held_out)
outputs, labels, metrics = predicted
predicted = outputs[:, :2], labels.clip(0), metrics["test_loss"]
"""
CASES = {
    "tokens, accumulated": "model, args = build(), "
    "arguments(gradient_accumulation_steps=4, eval_strategy='epoch')",
    "tokens": "model, args = build(), arguments(batch=6, max_steps=6)",
    "classes": """
model = build(kind=transformers.GPT2ForSequenceClassification, num_labels=3)
data, held_out = ([r | {"label": len(r["input_ids"]) % 3} for r in make_rows(n)] for n in (23, 5))
args = arguments(gradient_accumulation_steps=2, learning_rate=0.05)
""",
    "smoothed": "model, args = build(), arguments(label_smoothing_factor=0.1)",
    "by length": "model, args = build(), arguments(train_sampling_strategy='group_by_length')",
    "dropped": "model, args = build(), arguments(dataloader_drop_last=True, num_train_epochs=1.5)",
    "loader processes": "model, args = build(), arguments(dataloader_num_workers=1)",
    "stream": """
data = datasets.Dataset.from_list(make_rows(21)).to_iterable_dataset()
model, args = build(), arguments(max_steps=9)
""",
    "seeds apart": """
model, args = build(), arguments(accelerator_config={"use_seedable_sampler": False})
class Own(Trainer):
    def train(self):
        torch.manual_seed(nbcluster.rank())
        return super().train()
""",
    "own loss": """
model, args = build(), arguments(gradient_accumulation_steps=2)
class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        logits = outputs.logits[:, :-1].transpose(1, 2)
        loss = nn.functional.cross_entropy(logits, inputs["labels"][:, 1:], 1 + torch.arange(32.0))
        assert len(self.accelerator.gather(inputs["labels"][:, 0])) <= 4
        return (loss, outputs) if return_outputs else loss
""",
    "seq2seq": """
torch.manual_seed(0)
model = transformers.T5ForConditionalGeneration(transformers.T5Config(
    vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0,
    decoder_start_token_id=0,
))
args = arguments(
    transformers.Seq2SeqTrainingArguments, predict_with_generate=True, learning_rate=0.05
)
Own = transformers.Seq2SeqTrainer
""",
}


@pytest.mark.parametrize("case", in_ci(CASES, "tokens, accumulated", "classes"))
def test_it_trains_evaluates_and_predicts_as_one_process(cells, case):
    source = TRAIN.format(setup=CASES[case], trainer="Own" if "Own" in CASES[case] else "Trainer")
    run = compare(cells, source, "before", "loss", "logged", "predicted")
    assert notices(run) == ""
    if case == "tokens, accumulated":
        assert events_of(run, Progress)[-1].global_batch == 16
        assert len(run.scalars["validation/epoch_loss"]) == 2
    assert len(run.scalars["train/batch_loss"]) == cells["trainer"].state.global_step


TOKENIZER = """
import tokenizers
words = {word: index for index, word in enumerate(["<pad>", "<eos>", *"abcdefgh"])}
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
)
texts = [" ".join("abcdefgh"[: 2 + row % 7]) + " " for row in range(21)]
"""


def test_sft_with_lora_on_a_mapped_data_set(cells, tmp_path):
    cells.local(TOKENIZER)
    cells.local(f"""
        import peft, trl
        datasets.Dataset.from_dict({{"text": texts}}).save_to_disk({str(tmp_path / "rows")!r})
        data = datasets.load_from_disk({str(tmp_path / "rows")!r}).shuffle(seed=1)
    """)
    source = """
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        args = arguments(trl.SFTConfig, bf16=False, gradient_accumulation_steps=2)
        trainer = trl.SFTTrainer(
            build(), args, train_dataset=data, processing_class=tokenizer, peft_config=config
        )
        trainer.train()
        model = trainer.model
    """
    cells.local(source)
    expected = weights(cells.pop("model"))
    # As on another machine.
    (tmp_path / "rows").rename(tmp_path / "gone")
    assert notices(cells.remote(source)) == ""
    assert_close(weights(cells["model"]), expected)


def test_a_trainer_goes_to_the_workers_and_back_and_its_files_are_whole(cells, folder):
    make = """
        model = build()
        args = arguments(
            batch=BATCH, save_strategy="epoch", eval_strategy="epoch", save_total_limit=1,
            load_best_model_at_end=True, optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-3,
        )
        trainer = Trainer(model, args, collate, data, held_out)
    """
    cells.local(make.replace("BATCH", "4, output_dir='alone'"))
    cells.local("trainer.train(); trainer.train(); loss = trainer.evaluate()['eval_loss']")
    expected = weights(cells["model"]), cells["loss"]
    cells.local(make.replace("BATCH", "2"))
    cells.remote("trainer.train()")
    assert cells["trainer"].state.global_step == 12
    run = cells.remote("""
        trainer.train()
        trainer.save_model("final")
        loaded = transformers.AutoModelForCausalLM.from_pretrained("final")
    """)
    assert notices(run) == ""
    cells.local("args.per_device_eval_batch_size = 4; loss = trainer.evaluate()['eval_loss']")
    assert_close((weights(cells["model"]), cells["loss"]), expected)
    assert_close(weights(cells["loaded"]), expected[0])
    assert cells["model"].generate(cells["torch"].tensor([[1]]), max_new_tokens=2).shape[1] > 1
    (saved,) = (folder / "out").iterdir()
    names = {path.name for path in saved.iterdir()}
    assert names > {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"}
    assert json.loads((saved / "trainer_state.json").read_text())["best_metric"]


RECOVERED = """
def noisy(rows):
    batch = collate(rows)
    batch["input_ids"] *= torch.rand(batch["input_ids"].shape) > 0.1
    return batch

class Counts(TrainerCallback):
    def __init__(self):
        self.steps = []
    def on_step_end(self, args, state, control, **more):
        self.steps.append(state.global_step)

model, counts = build(dropout=0.2), Counts()
args = arguments(
    batch=6, optim="adamw_torch", learning_rate=0.01, eval_strategy="steps", eval_steps=3, **{more}
)
callbacks = [At({{{step}: die_if_armed}}), counts]
trainer = Trainer(model, args, {collate}, {data}, held_out, callbacks=callbacks)
loss = trainer.train().training_loss
logged, steps = [log.get("loss", 0) for log in trainer.state.log_history], counts.steps
"""
LOSSES = {
    "within an epoch": (7, "noisy", "data", {}, "at step 3 of epoch 2"),
    "between epochs": (4, "noisy", "data", {}, "after epoch 1"),
    "with no draws": (7, "collate", "data", {"max_steps": 10}, "at step 3 of epoch 2"),
    "accumulating": (3, "noisy", "data", {"gradient_accumulation_steps": 2}, "step 1 of epoch 2"),
    "with processes": (7, "noisy", "data", {"dataloader_num_workers": 1}, "step 3 of epoch 2"),
    "three ranks": (2, "noisy", "data", {"ddp_find_unused_parameters": False}, "step 2 of epoch 1"),
    "stream": (6, "collate", "data.to_iterable_dataset()", {"max_steps": 9}, "step 2 of epoch 2"),
}


@pytest.mark.parametrize("case", in_ci(LOSSES, "within an epoch"))
def test_a_run_that_loses_a_trainer_ends_bit_for_bit_the_same(cells, armed, case):
    step, collate, data, more, where = LOSSES[case]
    source = RECOVERED.format(step=step, collate=collate, data=data, more=more)
    workers = 3 if case == "three ranks" else 2
    run = recover(cells, source, armed, "loss", "logged", "steps", workers=workers)
    assert where in notices(run)
    assert len(notices(run).splitlines()) == 1


def train(actions="", **given):
    return f"""
        model = build()
        args = arguments(**{given!r})
        trainer = Trainer(model, args, collate, data, callbacks=[At({{{actions}}})])
        trainer.train()
    """


def test_a_long_epoch_is_stepped_steered_stopped_and_resumed(cells):
    source = train(num_train_epochs=1)
    run = cells.start(source, step=True, name="long")
    for steps in (1, 2):
        wait_until(lambda n=steps: len(run.scalars.get("train/batch_loss", ())) == n)
        run.wait("paused")
        if steps == 1:
            run.step()
    run.set(learning_rate=0.1)
    run.stop()
    cells.finish(run)
    assert (run.state, cells["trainer"].state.global_step) == ("stopped", 2)
    resumed = finish(cells, source, resume="long")
    rates = [log["learning_rate"] for log in cells["trainer"].state.log_history[:-1]]
    # Of steps 2, 4 and 6. It still falls to zero, now from 0.1 at step 3.
    assert rates == pytest.approx([0.5 * 5 / 6, 0.075, 0.025])
    assert [step for step, _ in resumed.scalars["train/batch_loss"]] == [1, 2, 3, 4, 5, 6]
    assert modules_named_in(resumed.logdir) == set()


@pytest.mark.usefixtures("every_epoch")
def test_more_epochs_a_fork_and_a_resume_on_fewer_workers(cells):
    constant = {"lr_scheduler_type": "constant", "per_device_train_batch_size": 2}
    cells.local(train(num_train_epochs=3, lr_scheduler_type="constant"))
    expected = weights(cells["model"])
    longer = cells.remote(train("7: lambda: control('Set(epochs=3)')", **constant))
    assert_close(weights(cells["model"]), expected)
    assert len(longer.scalars["train/epoch_loss"]) == 3

    short = finish(cells, train(max_steps=8, **constant), name="short")
    assert_close(weights(result(short.fork(1, epochs=3))["model"]), expected)
    with pytest.raises(nbcluster.RemoteError, match="its global batch is 6, where it was 4"):
        result(cells.start(train(max_steps=18, batch=6), resume="short"))
    resumed = finish(cells, train(max_steps=18, **constant), resume="short", workers=1)
    assert "the same global batch" in notices(resumed)
    assert_close(weights(cells["model"]), expected)


@pytest.mark.wide
def test_more_epochs_stretch_the_schedule_and_a_stream_has_none_to_set(cells):
    cells.remote(train("5: lambda: control('Set(epochs=4)')", logging_steps=1))
    rates = [log["learning_rate"] for log in cells["trainer"].state.log_history[:-1]]
    assert rates[6:] == pytest.approx([0.5 * (24 - step) / 24 for step in range(6, 24)])
    cells.local("data = data.to_iterable_dataset()")
    run = cells.remote(train("1: lambda: control('Set(epochs=4)')", max_steps=3))
    assert "max_steps decides" in events_of(run, Refused)[0].reason


@pytest.mark.wide
def test_a_callback_on_one_rank_saves_and_stops_all_and_its_checkpoint_resumes(cells):
    source = """
        class Stops(TrainerCallback):
            def on_step_end(self, args, state, control, **more):
                if state.is_world_process_zero and state.global_step == 3:
                    control.should_training_stop = control.should_save = True
        first = Trainer(build(), arguments(), collate, data, callbacks=[Stops()])
        assert first.train().global_step == 3
        trainer = Trainer(model := build(), arguments(), collate, data)
        assert trainer.train(resume_from_checkpoint="out/checkpoint-3").global_step == 12
    """
    cells.local(train())
    expected = weights(cells["model"])
    cells.remote(source)
    assert_close(weights(cells["model"]), expected)


LORA = """
import peft
model = peft.get_peft_model(
    transformers.AutoModelForCausalLM.from_pretrained(pretrained),
    peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
)
args = arguments(num_train_epochs={epochs}, lr_scheduler_type="constant")
Trainer(model, args, collate, data).train();
"""


def test_an_adapter_s_run_stores_and_fetches_only_the_adapter(cells, tmp_path, monkeypatch):
    cells["pretrained"] = str(tmp_path / "pretrained")
    cells.local("base = build(n_inner=2**14); base.save_pretrained(pretrained)")
    size = (tmp_path / "pretrained" / "model.safetensors").stat().st_size
    first = finish(cells, LORA.format(epochs=1), name="adapter")
    assert sum(path.stat().st_size for path in first.logdir.rglob("*")) < size / 8
    adapter = nbcluster.load("adapter").checkpoint()
    assert_close(adapter, {k: v for k, v in weights(cells["model"]).items() if "lora" in k}, 0)

    fetched, connection = [], cells.cluster._session.connection
    download = connection.download
    monkeypatch.setattr(
        connection, "download", lambda blobs, write: download(seen(list(blobs), fetched), write)
    )
    finish(cells, LORA.format(epochs=2), resume="adapter")
    assert 0 < sum(blob.size for blob in fetched) < size / 4
    assert_close(
        cells["model"].transformer.h[0].mlp.c_fc.weight,
        cells["base"].transformer.h[0].mlp.c_fc.weight,
        0,
    )

    cells.local("base.lm_head.weight.data += 1; base.save_pretrained(pretrained)")
    with pytest.raises(nbcluster.RemoteError, match=r"pretrained weights \S+ have other values"):
        result(cells.start(LORA.format(epochs=3), resume="adapter"))


def seen(blobs, record):
    record += blobs
    return blobs


@pytest.mark.wide
def test_a_sweep_in_a_kernel_brings_back_the_best_trial(kernel):
    kernel.run(IMPORTS + LANGUAGE)
    kernel.run("""
        %%cluster --sweep rate=1e-6,0.5
        rate = 1e-6
        args = arguments(learning_rate=rate, eval_strategy="epoch")
        trainer = Trainer(build(), args, collate, data, data)
        trainer.train()
    """)
    assert kernel.value("(rate, trainer.args.learning_rate, trainer.state.global_step)") == (
        0.5,
        0.5,
        12,
    )


@pytest.mark.wide
def test_what_would_hang_or_train_apart_is_refused(cells):
    with pytest.raises(nbcluster.RemoteError, match="auto_find_batch_size=True would"):
        cells.remote(train(auto_find_batch_size=True))
    with pytest.raises(nbcluster.RemoteError, match=r"Trainer\.evaluate or predict"):
        cells.remote("""
            trainer = Trainer(build(), arguments(), collate, data)
            if nbcluster.rank() == 0:
                trainer.evaluate(held_out)
            trainer.train()
        """)


ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision={precision!r})
model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
size = 4 // accelerator.num_processes
loader = DataLoader(data, size, shuffle=True, collate_fn=collate)
tests = DataLoader(held_out, size, collate_fn=collate)
model, optimizer, loader, tests = accelerator.prepare(model, optimizer, loader, tests)
for epoch in nbcluster.epochs(3, state=[model, optimizer]):
    if epoch == 2:
        die_if_armed()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
with torch.no_grad():
    logits = [accelerator.gather_for_metrics(model(**batch).logits[:, 0]) for batch in tests]
"""


def test_an_accelerate_loop_is_one_process_s_after_a_cell_with_other_settings(cells):
    cells.remote(ACCELERATE.format(precision="bf16"))
    assert "forward" not in vars(cells["model"])
    cells.local("import accelerate; accelerate.state.AcceleratorState._reset_state()")
    assert notices(compare(cells, ACCELERATE.format(precision="no"), "logits")) == ""


@pytest.mark.wide
def test_an_accelerate_loop_recovers(cells, armed):
    run = recover(cells, ACCELERATE.format(precision="no"), armed, "logits")
    assert len(notices(run).splitlines()) == 1
