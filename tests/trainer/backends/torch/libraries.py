"""What the tests of Trainer, Accelerate and Lightning share."""

import contextlib

import dask.config

from nbcluster.protocol.events import Checkpointed
from tests.support import PATIENCE, events_of

HELPERS = """
import signal

def control(message):
    '''As if the user had sent it just now.'''
    from nbcluster.protocol import controls
    if nbcluster.rank() == 0:
        cell = nbcluster.incell.membership.epochs.args[1]
        cell.controls._inbox.put(eval(message, vars(controls)))

def die_if_armed():
    if nbcluster.rank() == nbcluster.world_size() - 1 and os.path.exists(armed):
        os.remove(armed)
        os.kill(os.getpid(), signal.SIGKILL)
"""

# 21 rows of unequal length: with a global batch of 4, the last leaves a rank with nothing.
LANGUAGE = """
import datasets, transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

def build(dropout=0.0, kind=transformers.GPT2LMHeadModel, **more):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    return kind(transformers.GPT2Config(
        vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, **drops, **ids, **more
    ))

def make_rows(count):
    rng = np.random.default_rng(count)
    return [{"input_ids": rng.integers(1, 32, rng.integers(3, 12)).tolist()} for _ in range(count)]

def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids = nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    if "label" in rows[0]:
        labels = torch.tensor([row["label"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

def arguments(kind=TrainingArguments, batch=4, **given):
    '''`batch` is the global one.'''
    each = batch // nbcluster.world_size()
    return kind(**dict(
        output_dir="out", per_device_train_batch_size=each, per_device_eval_batch_size=each,
        num_train_epochs=2, optim="sgd", learning_rate=0.5, max_grad_norm=0, save_strategy="no",
        logging_steps=2, disable_tqdm=True, dataloader_pin_memory=False,
    ) | given)

class At(TrainerCallback):
    '''Calls a function as the step of that number begins, counted from 0.'''
    def __init__(self, actions):
        self.actions = actions
    def on_step_begin(self, args, state, control, **more):
        self.actions.get(state.global_step, lambda: None)()

data, held_out = (datasets.Dataset.from_list(make_rows(count)) for count in (21, 7))
"""


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_close(actual, expected, tolerance=1e-5):
    import torch

    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def compare(cells, source, *names, workers=2):
    """With the same cell in this process. Returns the run."""
    cells.local(source)
    expected = [weights(cells.pop("model")), *map(cells.pop, names)]
    run = cells.remote(source, workers=workers)
    assert_close([weights(cells["model"]), *map(cells.get, names)], expected)
    return run


@contextlib.contextmanager
def saving_every_step():
    with dask.config.set({"nbcluster.checkpoint.share": 1, "nbcluster.checkpoint.interval": "0s"}):
        yield


def recover(cells, source, armed, *names, workers=2):
    """A run in which the cell calls `die_if_armed` must end bit for bit as an undisturbed one."""
    undisturbed = cells.remote(source, seed=5, workers=workers)
    expected = [weights(cells.pop("model")), *map(cells.pop, names)]
    armed.touch()
    with saving_every_step():
        run = cells.start(source, seed=5, workers=workers)
    run.result(2 * PATIENCE)
    cells.finish(run)
    assert not armed.exists()
    assert events_of(run, Checkpointed)
    assert_close([weights(cells["model"]), *map(cells.get, names)], expected, 0)
    assert run.scalars == undisturbed.scalars
    return run
