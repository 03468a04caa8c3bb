"""Trainer and Accelerate with the user's own loaders, losses and callbacks."""

from concurrent.futures import Future

import pytest

import nbcluster
from tests.client.stored.cells import finish, result
from tests.support import notices
from tests.trainer.backends.torch.libraries import (
    HELPERS,
    LANGUAGE,
    compare,
    recover,
)

pytestmark = [pytest.mark.torch, pytest.mark.wide, pytest.mark.timeout(900)]


@pytest.fixture
def cells(cells, armed):
    cells.local(HELPERS + LANGUAGE)
    cells.local("import accelerate; accelerate.state.AcceleratorState._reset_state()")
    cells["armed"] = str(armed)
    return cells


def test_loaders_that_are_not_prepared_are_one_process_s(cells):
    source = """
        class Own(Trainer):
            def get_train_dataloader(self):
                size = self.args.per_device_train_batch_size
                return DataLoader(make_rows(21), size, shuffle=True, collate_fn=collate)
            def get_eval_dataloader(self, _=None):
                return DataLoader(make_rows(7), 3, collate_fn=collate)
        trainer = Own(
            model := build(), arguments(eval_strategy="steps"), collate, data, held_out,
            compute_metrics=lambda given: {"rows": len(given.predictions)},
        )
        trainer.train()
        logged = [log.get("eval_loss", 0) for log in trainer.state.log_history]
        rows = trainer.evaluate()["eval_rows"]
    """
    assert notices(compare(cells, source, "logged", "rows")) == ""
    assert cells["rows"] == 7


def test_a_loader_that_is_split_by_rank_is_not_split_again(cells):
    run = cells.remote("""
        seen = []
        def note(rows):
            seen.extend(row["index"] for row in rows)
            return collate(rows)
        rows = [row | {"index": index} for index, row in enumerate(make_rows(8))]
        class Own(Trainer):
            def get_train_dataloader(self):
                return DataLoader(rows[nbcluster.rank() :: 2], 2, collate_fn=note)
        Own(build(), arguments(num_train_epochs=1), collate, data).train()
        by_hand = gathered(seen)

        accelerator = accelerate.Accelerator()
        loader = DataLoader(range(10), 2, sampler=DistributedSampler(range(10)))
        parts = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(loader)]
        sampled = sorted(torch.cat(parts).tolist())
    """)
    assert cells["by_hand"] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert "has not been through accelerator.prepare" in notices(run)
    assert cells["sampled"] == list(range(10))


def test_notebook_launcher_calls_its_function_on_the_ranks(cells):
    cells.local("from accelerate import notebook_launcher")
    run = cells.remote("""
        found = []
        def main(label):
            own = accelerate.Accelerator()
            found.append(gathered((label, own.process_index, own.mixed_precision)))
        notebook_launcher(main, ("a",), num_processes=2, mixed_precision="bf16")
        accelerate.notebook_launcher(main, ("b",), 8)
    """)
    assert cells["found"] == [
        [("a", 0, "bf16"), ("a", 1, "bf16")],
        [("b", 0, "no"), ("b", 1, "no")],
    ]
    assert len(notices(run).splitlines()) == 1
    assert "asked for 8 processes" in notices(run)


def test_what_a_callback_asks_on_one_rank_is_done_on_all(cells):
    source = """
        class Asks(TrainerCallback):
            def __init__(self, event, step, flag):
                def ask(args, state, control, **more):
                    if state.is_world_process_zero and state.global_step == step:
                        setattr(control, flag, True)
                setattr(self, event, ask)
        class Notes(TrainerCallback):
            def on_evaluate(self, args, state, control, **more):
                done[-1].append(state.global_step)
            def on_save(self, args, state, control, **more):
                done[-1].append(-state.global_step)
        model, done = build(), []
        for accumulation, asked in (
            (1, [("on_epoch_begin", 0, "should_training_stop")]),
            (1, [("on_epoch_begin", 6, "should_training_stop")]),
            (2, [
                ("on_log", 2, "should_evaluate"), ("on_evaluate", 2, "should_save"),
                ("on_substep_end", 4, "should_training_stop"),
            ]),
        ):
            done.append([])
            args = arguments(gradient_accumulation_steps=accumulation, num_train_epochs=3)
            callbacks = [*(Asks(*each) for each in asked), Notes()]
            trainer = Trainer(model, args, collate, data, held_out, callbacks=callbacks)
            steps = trainer.train().global_step
            done[-1].append(steps)
    """
    compare(cells, source, "done")
    assert cells["done"] == [[1], [7], [2, -2, 4]]


def test_a_trainer_leaves_behind_its_process_s_gpus_and_uploads(cells):
    cells.local("trainer = Trainer(build(), arguments(batch=2), collate, data)")
    # As if it were made beside four GPUs.
    cells["trainer"].args._n_gpu, cells["trainer"]._train_batch_size = 4, 8
    cells["trainer"].push_in_progress = Future()
    cells.remote("""
        steps = trainer.train().global_step
        trainer.push_in_progress = __import__("concurrent.futures").futures.Future()
    """)
    assert cells["steps"] == cells["trainer"].state.global_step == 12
    assert cells["trainer"]._train_batch_size == 8


LOSSES = """
def each(model, inputs):
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    labels = inputs["labels"][:, 1:]
    losses = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return losses, labels > 12

LOSSES = {
    "own mask": lambda losses, mask, items: (losses * mask).sum() / mask.sum(),
    "mean of rows": lambda losses, mask, items: losses.sum(1).mean() / 8,
    "mean of some": lambda losses, mask, items: losses[losses > 0].mean(),
    "sum": lambda losses, mask, items: 0.05 * losses.sum(),
    "multiple of the count": lambda losses, mask, items: losses.sum() / (2 * items),
    "times its inverse": lambda losses, mask, items: losses.sum() * (1 / items),
}
class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return LOSSES[name](*each(model, inputs), num_items_in_batch)

trained = {}
for name in LOSSES:
    args = arguments(gradient_accumulation_steps=2, num_train_epochs=1, learning_rate=0.1)
    loss = Own(model := build(), args, collate, data).train().training_loss
    trained[name] = loss, model.lm_head.weight.detach()

accelerator = accelerate.Accelerator()
loader = DataLoader(data, 4 // accelerator.num_processes, collate_fn=collate)
model = build()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), loader
)
for batch in loader:
    accelerator.backward(model(**batch).loss.mean())
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_loss_is_weighted_by_its_own_count(cells):
    assert notices(compare(cells, LOSSES, "trained")) == ""


def test_weights_are_unfrozen_between_two_calls_of_train_but_not_during_one(cells):
    source = """
        model = build()
        model.transformer.h.requires_grad_(False)
        trainer = Trainer(model, arguments(num_train_epochs=1), collate, data)
        trainer.train()
        model.requires_grad_(True)
        trainer.optimizer = None
        trainer.train()
    """
    compare(cells, source)
    with pytest.raises(nbcluster.RemoteError, match="unfrozen during training"):
        cells.remote("""
            class Unfreezes(TrainerCallback):
                def on_train_begin(self, args, state, control, model, **more):
                    model.requires_grad_(True)
            model.transformer.h.requires_grad_(False)
            Trainer(model, arguments(), collate, data, callbacks=[Unfreezes()]).train()
        """)


def test_the_best_model_reaches_ranks_that_lack_its_disk(cells, tmp_path):
    cells["disks"] = str(tmp_path)
    source = """
        args = arguments(
            output_dir=f"{disks}/{nbcluster.rank()} of {nbcluster.world_size()}",
            save_strategy="epoch", eval_strategy="epoch", load_best_model_at_end=True,
            metric_for_best_model="age", greater_is_better=False,
        )
        trainer = Trainer(
            model := build(), args, collate, data, held_out,
            compute_metrics=lambda _: {"age": trainer.state.global_step},
        )
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    """
    compare(cells, source, "loss")
    assert cells["trainer"].state.best_global_step == 6


def test_a_later_loop_keeps_the_global_batch_or_says_that_it_cannot(cells):
    source = """
        steps = [
            Trainer(
                build(), arguments(per_device_train_batch_size=size, num_train_epochs=1),
                collate, data,
            ).train().global_step
            for size in sizes
        ]
    """
    cells["sizes"] = [2]
    finish(cells, source, name="first")
    cells["sizes"] = [2, 2, 7]
    run = finish(cells, source, resume="first", workers=1)
    assert cells["steps"] == [6, 6, 3]
    assert "begins with 1 rank, not 2" in notices(run)


ADAPTER = """
import peft
config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
base = build()
base.resize_token_embeddings(1024, mean_resizing=False)
base.lm_head.weight.data[-1, 0] = new_token
model = peft.get_peft_model(base, config)
first = next(weight for name, weight in model.named_parameters() if "lora_B" in name)
callbacks = [At({2: lambda: first.requires_grad_(False), 5: die_if_armed})]
args = arguments(num_train_epochs=1, ddp_find_unused_parameters=True)
Trainer(model, args, collate, data, callbacks=callbacks).train();
"""


def test_a_trained_weight_is_saved_once_frozen_and_a_new_token_s_row_is_compared(cells, armed):
    cells["new_token"] = 0.0
    recover(cells, ADAPTER, armed)
    finish(cells, ADAPTER, name="adapter")
    with pytest.raises(nbcluster.RemoteError, match=r"weights \S+wte.weight have other values"):
        result(cells.start(ADAPTER.replace("new_token", "1.0"), resume="adapter"))


def test_a_collator_that_no_variable_names_keeps_its_generator(cells, armed):
    cells.local("""
        import tokenizers
        words = {f"w{index}": index for index in range(32)}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")),
            pad_token="w0", mask_token="w1",
        )
    """)
    source = """
        Trainer(
            model := build(), arguments(),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.8, seed=1),
            data, callbacks=[At({6: die_if_armed})],
        ).train();
    """
    assert len(notices(recover(cells, source, armed)).splitlines()) == 1


STREAMS = """
class Rows(torch.utils.data.IterableDataset):
    def __init__(self, start=0):
        self.start = start
    def __iter__(self):
        return (self.start + int(torch.randint(1000, ())) for _ in range(12))

def draws(rows):
    return torch.tensor(rows), torch.rand(1 + nbcluster.rank())[0]

accelerator = accelerate.Accelerator()
batches = list(accelerator.prepare(DataLoader(Rows({start}), 2, collate_fn=draws)))
drawn = gathered(([float(number) for _, number in batches], float(torch.rand(()))))
"""


def test_ranks_read_one_stream_and_collate_it_with_numbers_of_their_own(cells):
    assert notices(cells.remote(STREAMS.format(start=0))) == ""
    (first, shared), (second, also_shared) = cells["drawn"]
    assert shared == also_shared
    assert len({*first, *second}) == 6
    assert "different rows" in notices(cells.remote(STREAMS.format(start="nbcluster.rank()")))


def test_batches_that_are_fetched_ahead_of_backward_get_a_notice(cells):
    run = cells.remote("""
        accelerator = accelerate.Accelerator()
        model, loader = accelerator.prepare(build(), DataLoader(data, 2, collate_fn=collate))
        for batch in list(loader):
            accelerator.backward(model(**batch).loss)
    """)
    assert "fetches several batches before it calls backward" in notices(run)


def test_a_rate_that_is_changed_under_a_warm_up_gets_a_notice(cells):
    source = """
        args = arguments(warmup_steps=10, learning_rate={rate}, max_steps={steps})
        callbacks = [At({{1: lambda: control("Set(learning_rate=0.04)")}})]
        Trainer(build(), args, collate, data, callbacks=callbacks).train();
    """
    first = finish(cells, source.format(rate=0.1, steps=3), name="warm")
    assert "scaled to a peak of 0.2" in notices(first)
    resumed = finish(cells, source.format(rate=0.3, steps=4), resume="warm")
    assert "the learning rate at 0.06, not 0.3" in notices(resumed)
