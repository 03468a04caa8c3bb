"""Forking from the chart, and choosing whose model comes back, in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.notebook.browser import STEPS
from tests.support import wait_until
from tests.support.browser import click, expect_state, start

pytestmark = pytest.mark.browser

HELD = "(int(model.optimizer.iterations), round(float(model.optimizer.learning_rate), 4))"


def row(panel, name):
    return panel.locator(f"[data-run='{name}']")


def form_of(panel):
    return panel.get_by_role("group", name="New fork")


def fork(panel, **fields):
    for name, value in fields.items():
        form_of(panel).locator(f"[name={name}]").fill(value)
    click(form_of(panel), "Start fork")


def click_epoch(panel, share):
    """At that share of the chart's width."""
    plot = panel.locator("[data-title=epoch_loss] .u-over")
    width = plot.evaluate("(plot) => plot.clientWidth")
    plot.click(position={"x": share * width, "y": 40})


def test_a_click_forks_an_ended_run_and_either_model_comes_back(notebook):
    panel = start(notebook, "%%cluster --name clicked\nmodel, history = train(4)")
    notebook.wait_for_cell(0)
    losses = notebook.evaluate("history.history['loss']")
    click_epoch(panel, 1 / 3)
    form = form_of(panel)
    expect(form.get_by_label("after epoch")).to_have_value("2")
    expect(form.get_by_label("Learning rate")).to_have_value("0.01")
    expect(form.get_by_label("Epochs")).to_have_value("4")
    fork(panel, learning_rate="fast")
    expect(form.get_by_role("alert")).to_contain_text("must be a number from 0 up")
    fork(panel, learning_rate="0.1", epochs="5")
    expect_state(row(panel, "clicked-fork"), "finished", "from clicked after epoch 2")
    expect(form).to_be_hidden()
    expect(panel.locator("[data-title=epoch_loss]")).to_contain_text("clicked-fork train")
    expect(row(panel, "clicked").get_by_text("in the notebook")).to_be_visible()
    assert notebook.evaluate(HELD) == [4 * STEPS, 0.01]

    panel.get_by_label("Use the model of clicked-fork").click()
    expect(panel).to_contain_text("The notebook has model, history from clicked-fork.")
    assert notebook.evaluate(HELD) == [5 * STEPS, 0.1]
    forked = notebook.evaluate("history.history['loss']")
    assert forked[:2] == losses[:2]
    assert forked[2] < losses[2]

    panel.get_by_label("Use the model of clicked", exact=True).click()
    expect(row(panel, "clicked").get_by_text("in the notebook")).to_be_visible()
    assert notebook.evaluate("history.history['loss']") == losses
    wait_until(lambda: "finished · gave the" in notebook.saved_outputs(0)[0].data["text/plain"])
    expect(panel.get_by_label("Use the model of clicked", exact=True)).to_be_focused()


@pytest.mark.wide
def test_the_keyboard_forks_a_paused_run_and_the_cell_ends_with_the_fork(notebook):
    cell = "%%cluster --step -n 1 --name keyed\nmodel, history = train(4)"
    panel = start(notebook, cell, "print(len(history.epoch), 'epochs')")
    expect_state(panel, "paused", "epoch 1/4 done")
    click(panel, "Step")
    expect_state(panel, "paused", "epoch 2/4 done")
    chart, keys = panel.locator("[data-title=epoch_loss] .nbc-plot"), notebook.page.keyboard
    for key in ("ArrowLeft", "ArrowLeft", "Enter"):
        chart.press(key)
    expect(form_of(panel).get_by_label("after epoch")).to_have_value("1")
    expect(form_of(panel).get_by_label("Learning rate")).to_have_value("0.01")
    keys.type("0.05")
    keys.press("Tab")
    keys.type("3")
    keys.press("Enter")
    expect(chart).to_be_focused()

    panel.get_by_label("Use the model of keyed", exact=True).press("ArrowDown")
    expect(notebook.output(1)).to_contain_text("3 epochs")
    expect(notebook.output(0)).to_contain_text("keyed goes on.")
    assert notebook.evaluate(HELD) == [3 * STEPS, 0.05]

    notebook.save()
    notebook.reload()
    expect_state(row(panel, "keyed"), "paused")
    click(panel, "Resume")
    expect_state(panel, "finished")
    assert notebook.evaluate(HELD) == [3 * STEPS, 0.05]


@pytest.mark.wide
def test_a_fork_waits_for_its_parents_workers_and_can_be_stopped_there(notebook):
    panel = start(notebook, "%%cluster --name holder\nmodel, history = train(10_000)")
    click(panel, "Fork")
    fork(panel, epoch="9999")
    expect(form_of(panel).get_by_role("alert")).to_contain_text("cannot share 9999")
    fork(panel, epoch="1", name="waiter")
    expect_state(row(panel, "waiter"), "queued", "needs workers that holder holds")
    panel.get_by_label("Use the model of waiter").click()
    expect(panel).to_contain_text("The cell will end with the results of waiter.")
    click(panel, "Stop waiter")
    expect(panel).to_contain_text("waiter has ended with no results.")
    expect(panel).to_contain_text("The cell will end with the results of holder.")
    click(panel, "Stop")
    expect(panel).to_contain_text("The notebook has model, history from holder.")


@pytest.mark.wide
def test_an_interrupt_stops_the_chosen_fork_too_and_brings_its_model(notebook):
    panel = start(notebook, "%%cluster --step --name halted\nmodel, history = train(10_000)")
    expect_state(panel, "paused", "epoch 1/")
    click(panel, "Fork")
    fork(panel, learning_rate="0.002", name="chosen")
    panel.get_by_label("Use the model of chosen").click()
    expect(panel.locator("[data-title=epoch_loss]")).to_contain_text("chosen train")
    notebook.interrupt()
    expect(notebook.output(0)).to_contain_text("KeyboardInterrupt: Training was stopped")
    expect_state(row(panel, "halted"), "stopped")
    expect_state(row(panel, "chosen"), "stopped")
    steps, rate = notebook.evaluate(HELD)
    assert (steps >= 2 * STEPS, rate) == (True, 0.002)
