"""Real forks in a real kernel's panel, driven by the messages that a page sends."""

import contextlib

import pytest

from tests.support import wait_until

SETUP = """
import dask, nbcluster, numpy as np
from nbcluster.notebook.panel.channel import channels

weights = np.zeros(1)

def latest_panel():
    return list(channels.values())[-1].receive.__self__

def send(panel, run, **message):
    panel.channel.receive(message | {"run": rows(panel)[run]["id"]})

def rows(panel):
    return {row["name"]: row for row in panel.status["family"]["runs"]}

def lines(panel):
    charts, series = panel._charts()
    return {line: list(series[key].steps) for line, key in charts[0].keys.items()}
"""
# It changes an input in place, and assigns a name.
COUNTING = """
import tensorflow as tf
for epoch in nbcluster.epochs(3, state=[weights]):
    weights += 1
    tf.summary.scalar("count", weights[0], epoch)
total = [float(weights[0])]
del epoch
"""
FIELDS = {"type": "fork", "id": "1", "epochs": "", "learning_rate": "", "name": ""}


class Page:
    def __init__(self, kernel):
        self.kernel, self.value = kernel, kernel.value

    def run(self, cell, panel="panel"):
        reply = self.kernel.attempt(cell)
        self.kernel.run(f"{panel} = latest_panel()")
        return reply

    def family(self, panel="panel"):
        return self.value(f"{panel}.status['family']")

    def fork(self, run, **fields):
        self.kernel.run(f"send(panel, {run!r}, **{FIELDS | fields})")
        self.ended(fields["name"])

    def ended(self, name):
        def state():
            family = self.family()
            assert not (family["attempt"] or {}).get("error")
            row = next((row for row in family["runs"] if row["name"] == name), None)
            assert not row or row["state"] != "failed", row["trouble"]
            return row and row["state"]

        wait_until(lambda: state() == "finished")

    def pick(self, run, overwrite=False):
        self.kernel.run(f"send(panel, {run!r}, type='pick', overwrite={overwrite})")
        return tuple(self.value("(float(weights[0]), total)"))

    def says(self, text):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.family()["holding"] == text)
        assert self.family()["holding"] == text


@pytest.fixture
def page(kernel):
    kernel.run(f"{SETUP}\nevery_epoch = dask.config.set({{'nbcluster.checkpoint.share': 1}})")
    yield Page(kernel)
    kernel.run("every_epoch.__exit__(None, None, None)")


def test_results_change_places_and_spare_what_later_cells_have_set(page):
    page.kernel.run("original = weights")
    page.run(f"%%cluster -n 1 --name first{COUNTING}")
    page.fork("first", epoch="2", epochs="5", name="second")
    page.fork("second", epoch="4", epochs="6", name="third")
    drawn = {"first": [0, 1, 2], "second": [1, 2, 3, 4], "third": [3, 4, 5]}
    assert page.value("lines(panel)") == drawn
    assert page.value("rows(panel)['third']['origin']") == "from second after epoch 4, epochs = 6"
    page.says("The notebook has weights, total from first.")

    assert page.pick("third") == (6, [6])
    assert page.value("float(original[0])") == 3
    # The next run makes the earlier ones let go of what the notebook no longer has.
    page.kernel.run("%%cluster -n 1\npass")
    assert page.pick("first") == (3, [3])
    assert page.value("weights is original")

    page.kernel.run("total = 'mine'")
    assert page.pick("second") == (5, "mine")
    page.says("The notebook has weights from second.")
    assert page.family()["spared"]["names"] == "total"
    assert page.pick("second", overwrite=True) == (5, [5])
    saved = page.value("panel._final_output()[0]['text/plain']")
    assert "second: finished · from first after epoch 2, epochs = 5 · gave the notebook" in saved


@pytest.mark.wide
def test_forks_from_the_magic_and_from_python_show_on_both_panels(page):
    page.run(f"%%cluster -n 1 --name shown{COUNTING}")
    page.run("%cluster fork shown epoch=1 epochs=4", "own")
    assert page.value("lines(own)") == {"shown": [0, 1, 2], "shown-fork": [0, 1, 2, 3]}
    page.says("The notebook has weights, total from shown-fork.")
    page.kernel.run("nbcluster.current().runs()[-1].fork(2, name='coded', epochs=3).result()")
    page.ended("coded")
    wait_until(lambda: "coded" in page.value("list(rows(own))"))
    assert page.pick("coded") == (3, [3])
    assert page.pick("shown-fork") == (4, [4])
    assert page.pick("shown") == (3, [3])


@pytest.mark.wide
def test_a_run_that_failed_is_forked_from_before_its_failure(page):
    failing = COUNTING.replace("weights += 1", "weights += 1\n    assert epoch < 2")
    assert page.run(f"%%cluster -n 1 --name broken{failing}").status == "error"
    page.fork("broken", epoch="1", epochs="2", name="shorter")
    page.says("The notebook has no results of these runs.")
    assert not page.value("rows(panel)['broken']['can_pick']")
    assert page.pick("shorter") == (2, [2])


@pytest.mark.wide
def test_a_background_cell_takes_the_picked_fork(page):
    page.run(f"%%cluster -n 1 --name behind --background --step{COUNTING}")
    wait_until(lambda: page.value("panel.status['state']") == "paused")
    page.fork("behind", epoch="1", epochs="4", name="ahead")
    page.kernel.run("send(panel, 'ahead', type='pick', overwrite=False)")
    page.says("The notebook has weights, total from ahead.")
    page.kernel.run("%cluster resume behind")
    page.ended("behind")
    assert page.value("(float(weights[0]), total)") == (4, [4])


@pytest.mark.wide
def test_a_click_after_an_initial_epoch_forks_that_epoch_and_a_refusal_shows(page):
    page.run("""
        %%cluster -n 1 --name late
        import keras
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse")
        history = model.fit(np.ones((4, 1)), np.ones(4), initial_epoch=5, epochs=8, verbose=0)
    """)
    page.fork("late", epoch="6", epochs="9", name="later")
    assert page.value("lines(panel)") == {"late train": [5, 6, 7], "later train": [5, 6, 7, 8]}
    assert page.value("nbcluster.current().runs()[-1]._tracker.forked_at") == 1
    assert page.value("rows(panel)['later']['origin']") == "from late after epoch 6, epochs = 9"
    with pytest.raises(AssertionError, match="the optimizer follows a schedule"):
        page.fork("late", epoch="6", learning_rate="0.5", name="refused")
