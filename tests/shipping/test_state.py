"""State that a plain cell would read or advance goes with a cell, and comes back."""

import numpy as np
import pytest

from tests.support import Cells, every_backend, notices
from tests.support.parity import assert_close

TURN = "keras.layers.RandomRotation(0.2, seed=3)"
IMPORTS = "import random, keras, numpy as np, tensorflow as tf\n"
DRAWS = """
drawn = drawn + [random.random(), np.random.random(), float(tf.random.normal([]))]
drawn.append(float(keras.random.normal(())))
"""
TRAINS = """
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.eye(8, 3), np.arange(8.0), batch_size=4, shuffle=False, verbose=0)
drawn = drawn + model.get_weights()
"""


def assert_as_in_plain_cells(cells, plain, *later, name="drawn"):
    """The later cells run on the cluster, but for the last."""
    # Before 3.13, seeding Keras leaves its generator as the other notebook has left it.
    plain = f"keras.utils.clear_session(free_memory=False)\n{plain}"
    alone = Cells(None)
    for source in (IMPORTS + plain, *later):
        alone.local(source)
    cells.local(IMPORTS + plain)
    assert [notices(cells.remote(source)) for source in later[:-1]] == [""] * (len(later) - 1)
    cells.local(later[-1])
    assert_close(cells[name], alone[name])


@every_backend
def test_a_seed_from_a_plain_cell_gives_the_local_weights_and_numbers(cells):
    plain = "keras.utils.set_random_seed(42); drawn = []" + DRAWS
    assert_as_in_plain_cells(cells, plain, DRAWS + TRAINS, DRAWS, DRAWS)


def test_a_seed_from_a_cluster_cell_holds_in_later_cells(cells):
    assert_as_in_plain_cells(cells, "drawn = []", "keras.utils.set_random_seed(1)", DRAWS, DRAWS)


@every_backend
def test_the_seed_flag_decides_alone_and_repeats_a_run_by_the_seed_that_it_showed(cells):
    def draws(**flags):
        cells["drawn"] = []
        return cells.remote(DRAWS, **flags)._tracker.seed, cells["drawn"]

    cells.local(IMPORTS)
    seed, first = draws()
    assert draws()[1] != first
    cells.local("keras.utils.set_random_seed(42); before = random.getstate()")
    assert draws(seed=seed)[1] == first
    cells.local("assert random.getstate() == before")


def test_two_runs_at_once_do_not_draw_the_same_numbers(cells):
    cells.local(IMPORTS + "keras.utils.set_random_seed(42); drawn = []")
    runs = [cells.start(DRAWS) for _ in range(2)]
    cells.local("keras.utils.set_random_seed(42); from random import seed")
    runs.append(cells.start(DRAWS + "seed(1)"))
    first, second, seeded_again = (cells.finish(run).result()["drawn"] for run in runs)
    assert (set(first) & set(second), seeded_again) == (set(), first)
    assert ["follows a seed of its own" in notices(run) for run in runs] == [False, True, False]


@pytest.mark.parametrize(
    "dataset",
    [
        "tf.data.Dataset.range(10).shuffle(10, seed=1)",
        f"tf.data.Dataset.from_tensors(np.eye(4)[..., None]).map({TURN})",
    ],
    ids=["shuffle", "augmentation"],
)
def test_a_dataset_moves_on_from_pass_to_pass(cells, dataset):
    once = "drawn = drawn + [[element.numpy() for element in data]]"
    assert_as_in_plain_cells(cells, f"data, drawn = {dataset}, []\n{once}", once, once, once)
    assert len({np.array(each).tobytes() for each in cells["drawn"]}) == 4


def test_determinism_and_tf32_travel_and_do_not_stay(cells):
    look = """
from tensorflow.python.framework import config
switches = config.is_op_determinism_enabled(), config.tensor_float_32_execution_enabled()
"""
    switch = "config.{}_op_determinism(); config.enable_tensor_float_32_execution({})"
    cells.local(IMPORTS + "drawn = []" + look + switch.format("enable", False))
    try:
        cells.remote(TRAINS + look)
        assert cells["switches"] == (True, False)
    finally:
        cells.local(switch.format("disable", True))
    cells.remote(look)
    assert cells["switches"] == (False, True)


def test_a_tutorials_device_setup_runs(cells):
    run = cells.remote("""
        import tensorflow as tf
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.threading.set_inter_op_parallelism_threads(7)
    """)
    assert notices(run).startswith("`set_inter_op_parallelism_threads` had no effect")


def test_automatic_xla_is_settled_where_the_model_runs(cells, monkeypatch):
    cells.local(IMPORTS + "auto, asked = (keras.Sequential([keras.layers.Dense(1)]) for _ in 'ab')")
    # As in a notebook that has a GPU.
    monkeypatch.setattr("keras.Model._resolve_auto_jit_compile", lambda model: True)
    cells.local("auto.compile('sgd', 'mse'); asked.compile('sgd', 'mse', jit_compile=True)")
    cells.remote("there = auto.jit_compile, asked.jit_compile")
    assert (cells["there"], cells["auto"].jit_compile) == ((False, True), True)


SAVING = """
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
module = tf.Module()
module.counts = [tf.Variable(0)]
checkpoint = tf.train.Checkpoint(model=model, module=module, step=tf.Variable(0))
manager = tf.train.CheckpointManager(checkpoint, "saved", max_to_keep=2)
"""
SAVE = """
model.fit(np.eye(8, 3), np.arange(8.0), batch_size=4, shuffle=False, verbose=0)
module.counts[0].assign(checkpoint.step.assign_add(1))
manager.save()
weights = model.get_weights()
"""
RESTORE = """
model.set_weights([0 * each for each in weights])
module.counts[0].assign(checkpoint.step.assign(0))
checkpoint.restore(manager.latest_checkpoint).assert_existing_objects_matched()
counts = checkpoint.step, module.counts[0], checkpoint.save_counter
found = model.get_weights(), *map(int, counts)
"""


@pytest.mark.parametrize("where", ["local", "remote"])
def test_a_checkpoint_and_its_manager_work_across_cells(cells, folder, where):
    cells.local(IMPORTS)
    getattr(cells, where)(SAVING)
    for run in (cells.remote, cells.local, cells.remote):
        run(SAVE)
    for run in (cells.remote, cells.local, cells.remote):
        run(RESTORE)
        assert_close(cells["found"], (cells["weights"], 3, 3, 3))
    assert sorted(path.stem for path in folder.glob("saved/*.index")) == ["ckpt-2", "ckpt-3"]
