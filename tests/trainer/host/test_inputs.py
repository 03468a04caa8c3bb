"""Inputs and summaries under JAX and PyTorch, which have no pipeline of their own."""

import pytest

from nbcluster import RemoteError
from tests.support import notices, other_backends
from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process

pytestmark = other_backends

LOADER = """
import os, torch
tally = {tally!r}
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, i):
        with open(f"{{tally}}-{{os.getpid()}}", "a") as file:
            file.write(".")
        return torch.from_numpy(x[i]) + {noise}, y[i]
torch.manual_seed(1)
out = fit(classifier(), torch.utils.data.DataLoader(Rows(), 20, shuffle=True), epochs=3)
out = out, os.path.getsize(f"{{tally}}-{{os.getpid()}}")
"""


# Rank 0's turns are batches 0, 1 and 3 of five. One more is read to build the model.
@pytest.mark.parametrize(
    ("noise", "rows", "obstacle"),
    [
        ("0", 200, None),
        ("torch.randn(6)", 320, "`__getitem__` of `Rows` draws from a random"),
        ("torch.empty(6).uniform_()", 320, "`__getitem__` of `Rows` changes a random generator"),
    ],
)
def test_ranks_take_turns_at_a_loader_unless_it_draws(cells, tmp_path, noise, rows, obstacle):
    body = LOADER.format(tally=str(tmp_path / "tally"), noise=noise)
    run = on_cluster(cells, body)
    (found, read), (wanted, _) = run.result(150)["out"], on_one_process(body)
    assert_close(found, wanted)
    assert (read, notices(run)) == (rows, "")
    named = run._tracker.record.progress.input_obstacle
    assert named.startswith(obstacle) if obstacle else named is None


@pytest.mark.wide
@pytest.mark.backends("jax")
def test_ragged_rows_are_padded_as_in_one_process(cells):
    """Stock Keras on PyTorch cannot take them."""
    body = """
        model = keras.Sequential([
            keras.Input((None,), dtype="int32"), layers.Embedding(9, 4),
            layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax"),
        ])
        model.compile(keras.optimizers.SGD(0.3), SPARSE)
        # Only the first rows of a batch are long.
        short = tokens[:12] * (np.arange(5) < np.array([[5], [2], [2], [2]] * 3))
        ragged = tf.RaggedTensor.from_tensor(short + (np.arange(5) < 1), padding=0)
        rows = tf.data.Dataset.from_tensor_slices((ragged, y[:12])).map(lambda a, b: (a % 9, b))
        out = fit(model, rows.ragged_batch(4))
    """
    assert_parity(cells, body)
    with pytest.raises(RemoteError, match=r"Pad it first with `.to_tensor\(\)`"):
        on_cluster(cells, body.replace("rows.ragged_batch(4)", "ragged, y[:12]")).result(150)


def test_tensorboardx_streams_from_rank_0(cells, folder):
    run = cells.remote("""
        import keras
        from tensorboardX import SummaryWriter
        with SummaryWriter("runs/own") as writer:
            for step in range(3):
                writer.add_scalar("error", step / 2, step)
        del writer
    """)
    assert run.scalars == {"own/error": [(0, 0), (1, 0.5), (2, 1)]}
    assert len(list((folder / "runs" / "own").iterdir())) == 1


def test_a_library_that_the_cell_imports_goes_on_from_the_notebooks_seed(cells):
    seeds = "import tensorflow, torch; tensorflow.random.set_seed(4); torch.manual_seed(4)"
    source = """
        import keras, tensorflow as tf, torch as library
        order = [int(i) for i in tf.data.Dataset.range(9).shuffle(9)], library.randperm(9).tolist()
    """
    cells.local(seeds)
    cells.local(source)
    wanted = cells["order"]
    cells.local(f"{seeds}; del keras, tf, library, order")
    # New trainers, which have loaded neither.
    cells.remote(source, workers=1, strategy="none")
    assert cells["order"] == wanted


@pytest.mark.wide
def test_a_tensorboard_callback_that_is_first_to_import_tensorflow_repeats_no_point(cells):
    source = """
        import keras, numpy as np, sys
        assert "tensorflow" not in sys.modules
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        board = keras.callbacks.TensorBoard("board")
        model.fit(np.ones((4, 1)), np.ones(4), epochs=2, verbose=0, callbacks=[board])
    """
    run = cells.remote(source, workers=2, strategy="none")
    assert [len(run.scalars[f"train/epoch_{tag}"]) for tag in ("loss", "learning_rate")] == [2, 2]
