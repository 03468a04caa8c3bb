"""nbcluster beside Colab's packages: ipykernel 6, IPython 7 and ipywidgets 7, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.colab.conftest import PACKAGES
from tests.notebook.browser import ENDLESS, LOOP, STEPS, pause
from tests.support.browser import (
    Notebook,
    apply,
    click,
    expect_chart_to_move,
    expect_state,
    new_page,
    open_sidebar,
)

pytestmark = [pytest.mark.colab, pytest.mark.timeout(900)]

ITERATIONS = "int(model.optimizer.iterations)"


def test_installing_changes_no_package(colab):
    pinned = dict(re.findall(r"^(\S+)==(\S+)", PACKAGES.read_text(), re.MULTILINE))
    assert pinned.items() <= colab.before.items() <= colab.after.items()
    assert "nbcluster" in colab.after


def test_the_quickstart_runs(quickstart):
    page = quickstart.page.locator("#notebook")
    expect(page.locator(".output_error")).to_have_count(0)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)% after 30", page.inner_text())[1]) > 90
    panel = page.locator(".nbc-panel").first
    expect_state(panel, "finished", "30 epochs")
    expect(panel.locator("[data-rank]")).to_have_count(2)
    expect(panel.locator("[data-title=epoch_accuracy] canvas")).to_be_visible()
    kernel = "[__import__(name).__version__ for name in ('ipykernel', 'IPython', 'ipywidgets')]"
    assert quickstart.value(kernel) == ["6.17.1", "7.34.0", "7.7.1"]


def test_every_control_works_with_a_cell_queued_behind(notebook):
    panel = notebook.start(f"%%cluster\n{ENDLESS}").locator(".nbc-panel")
    report = notebook.start(f"print({ITERATIONS}, 'steps')")
    expect_chart_to_move(panel)
    pause(panel)
    apply(panel, "Learning rate", "0.125")
    apply(panel, "Epochs", "9000")
    click(panel, "Step")
    expect_state(panel, "paused", "/9,000 done")
    click(panel, "Output of rank 1")
    expect(panel).to_contain_text("Rank 1 has printed nothing")
    click(panel, "Resume")
    expect_state(panel, "running")
    steps = pause(panel)
    click(panel, "Stop")
    expect_state(panel, "stopped")
    expect(report).to_contain_text(f"{steps} steps")
    assert notebook.value("float(model.optimizer.learning_rate)") == 0.125


def test_a_cell_that_blocks_takes_clicks_and_an_interrupt_keeps_its_results(notebook):
    cell = notebook.start(f"%%time\n%%cluster\n{ENDLESS}")
    expect_chart_to_move(panel := cell.locator(".nbc-panel"))
    steps = pause(panel)
    notebook.interrupt()
    expect(cell).to_contain_text("KeyboardInterrupt: Training was stopped")
    assert notebook.value(ITERATIONS) == steps


def test_a_second_interrupt_kills_the_run(notebook):
    cell = notebook.start("%%cluster\nlost = print('asleep') or time.sleep(9999)")
    expect(cell.locator(".output_stdout")).to_contain_text("asleep")
    notebook.interrupt()
    expect(cell).to_contain_text("Interrupt again")
    notebook.interrupt()
    expect(cell).to_contain_text("KeyboardInterrupt: The run was killed")
    assert notebook.value("'lost' in globals()") is False


def test_a_background_run_moves_and_says_when_a_click_must_wait(notebook, server):
    cell = notebook.finish(notebook.start(f"%%cluster --background\n{ENDLESS}"))
    expect_chart_to_move(panel := cell.locator(".nbc-panel"))
    comparison = notebook.start("%cluster compare").locator(".nbc-compared")
    expect(comparison).to_contain_text("running")
    waiting = (
        "import os\nprint('busy', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    expect(notebook.start(waiting).locator(".output_stdout")).to_contain_text("busy")
    click(panel, "Pause")
    expect(panel).to_contain_text("has not taken your click yet")
    expect_chart_to_move(panel)
    (server.folder / "go").touch()
    expect_state(panel, "paused")
    expect(panel.locator(".nbc-contact")).to_be_hidden()
    click(panel, "Stop")
    expect_state(cell.locator("nbcluster-panel:has(img) .nbc-panel"), "stopped")
    expect(comparison).not_to_contain_text("running")
    assert notebook.value("len(history.epoch)") > 0


def test_a_background_panel_moves_where_updates_from_threads_are_not_shown(notebook):
    """As in Colab. Here the kernel drops them."""
    mute = (
        "import threading\nfrom nbcluster.notebook.panel.channel import Channel\n"
        "post, main = Channel.post, threading.main_thread()\n"
        "is_reply = lambda: get_ipython().kernel.get_parent()['msg_type'] == 'comm_msg'\n"
        "Channel.post = lambda *a: threading.current_thread() is main and is_reply() and post(*a)"
    )
    notebook.start(mute)
    try:
        panel = notebook.start(f"%%cluster --background\n{ENDLESS}").locator(".nbc-panel")
        expect_chart_to_move(panel)
        pause(panel)
        click(panel, "Stop")
        expect_state(panel, "stopped")
    finally:
        notebook.start("Channel.post = post")


def test_a_sweep_brings_back_its_best_trial(notebook):
    cell = notebook.start("%%cluster --sweep rate=0.,0.05 --metric loss\nmodel, _ = train(2, rate)")
    expect(notebook.finish(cell).locator("[data-trial='2']")).to_contain_text("best")
    assert notebook.value(f"(rate, {ITERATIONS})") == (0.05, 2 * STEPS)


@pytest.mark.parametrize(
    ("typed", "ending"),
    [
        ("%cluster disc", "onnect"),
        ("%%cluster --backg", "round"),
        ("%%cluster --strategy=mi", "rrored"),
    ],
)
def test_tab_completes(quickstart, typed, ending):
    assert quickstart.completions(typed) == [typed + ending]


def test_a_reloaded_page_gets_the_panel_while_its_cell_waits(notebook):
    panel = notebook.start(f"%%cluster --step\n{LOOP}").locator(".nbc-panel")
    expect_state(panel, "paused", "epoch 1/")
    notebook.save_and_reload()
    click(panel, "Step")
    expect_state(panel, "paused", "epoch 2/")
    click(panel, "Stop")
    expect_state(panel, "stopped")


def test_jupyterlab_needs_no_widgets_of_its_own_version(notebook, server):
    address = notebook.value("nbcluster.current().client.scheduler.address")
    cells = [
        f"%load_ext nbcluster\n%cluster connect {address}\nimport nbcluster",
        f"%%cluster --step\n{LOOP}",
    ]
    with new_page(notebook.page.context.browser) as page:
        lab = Notebook(page, server, cells=cells)
        lab.run_all()
        expect_state(panel := lab.output(1).locator(".nbc-panel"), "paused", "epoch 1/")
        lab.reload()
        click(panel, "Step")
        expect_state(panel, "paused", "epoch 2/")
        click(open_sidebar(lab), "Stop")
        expect_state(panel, "stopped")
