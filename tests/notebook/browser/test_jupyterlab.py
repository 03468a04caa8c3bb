"""The panel, the sidebar and the editor, in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from tests.notebook.browser import ENDLESS, REPORT, STEPS, assert_held_at, pause
from tests.support.browser import (
    apply,
    click,
    expect_chart_to_move,
    expect_state,
    open_sidebar,
    start,
)

pytestmark = pytest.mark.browser


def test_pause_resume_and_stop_under_run_all(notebook):
    panel = start(notebook, f"%%cluster\n{ENDLESS}", REPORT)
    expect_chart_to_move(panel)
    expect(panel.locator("[data-rank]")).to_have_count(2)
    first = pause(panel)
    click(panel, "Resume")
    expect_state(panel, "running")
    expect_chart_to_move(panel)
    second = pause(panel)
    assert second > first

    click(panel, "Stop")
    expect_state(panel, "stopped")
    expect(notebook.output(1)).to_contain_text("epochs")
    assert_held_at(notebook, second)


def test_step_epochs_and_learning_rate_in_a_single_cell(notebook):
    notebook.set_cells("%%cluster --step\nmodel, history = train(3)")
    notebook.run(0)
    panel = notebook.output(0).locator(".nbc-panel")
    expect_state(panel, "paused", "epoch 1/3 done")
    click(panel, "Step")
    expect_state(panel, "paused", "epoch 2/3 done")
    apply(panel, "Epochs", "1")
    expect(panel.get_by_role("alert")).to_contain_text("Epoch 2 has begun")
    apply(panel, "Epochs", "5")
    expect(panel).to_contain_text("epoch 2/5 done")
    panel.get_by_label("Learning rate").fill("0")
    notebook.page.keyboard.press("Enter")
    click(panel, "Resume")
    expect_state(panel, "finished", "5 epochs")

    assert notebook.evaluate("int(model.optimizer.iterations)") == 5 * STEPS
    assert notebook.evaluate("float(model.optimizer.learning_rate)") == 0
    losses = notebook.evaluate("history.history['loss']")
    assert losses[0] > losses[1] > losses[2]
    assert losses[2:] == pytest.approx([losses[2]] * 3, rel=1e-4)


def test_a_running_fit_is_stepped_retuned_and_shortened_under_run_all(notebook):
    panel = start(notebook, f"%%cluster\n{ENDLESS}", REPORT)
    expect_chart_to_move(panel)
    apply(panel, "Learning rate", "0.5e-2")
    click(panel, "Step")
    expect_state(panel, "paused", "done")
    total = int(re.search(r"epoch (\d+)/", panel.inner_text())[1]) + 1
    apply(panel, "Epochs", str(total))
    click(panel, "Resume")
    expect(notebook.output(1)).to_contain_text(f"{total} epochs, {total * STEPS} steps")
    assert notebook.evaluate("float(model.optimizer.learning_rate)") == pytest.approx(0.005)


def test_the_panel_outlasts_clear_output(notebook):
    cell = (
        "%%cluster --step\nfrom IPython.display import clear_output\n"
        "for epoch in nbcluster.epochs(2):\n"
        "    print(f'<b>round {epoch} on rank {nbcluster.rank()}</b>')\n"
        "    clear_output(wait=True)"
    )
    panel = start(notebook, cell)
    expect_state(panel, "paused")
    click(panel, "Resume")
    expect_state(panel, "finished")
    printed = notebook.output(0).locator(".jp-RenderedText")
    expect(printed).to_have_text("<b>round 1 on rank 0</b>")
    click(panel, "Output of rank 1")
    expect(panel.locator(".nbc-output")).to_contain_text("<b>round 1 on rank 1</b>")


@pytest.mark.parametrize(
    "cell",
    [
        f"%%time\n%%cluster\n{ENDLESS}",
        f"_ = get_ipython().run_cell_magic('cluster', '', {ENDLESS!r})",
    ],
    ids=["time", "direct"],
)
def test_the_controls_work_in_a_cell_that_blocks_the_kernel(notebook, cell):
    panel = start(notebook, cell)
    expect_chart_to_move(panel)
    steps = pause(panel)
    notebook.interrupt()
    expect(notebook.output(0)).to_contain_text("KeyboardInterrupt: Training was stopped")
    notebook.wait_for_cell(0)
    assert_held_at(notebook, steps)


def test_a_background_run_moves_and_takes_clicks_while_another_cell_computes(notebook):
    busy = "while nbcluster.current().runs()[-1].state != 'stopped':\n    time.sleep(0.05)"
    panel = start(notebook, f"%%cluster --background\n{ENDLESS}", busy)
    expect_chart_to_move(panel)
    steps = pause(panel)
    expect(panel.locator(".nbc-summary")).not_to_contain_text("left")
    click(panel, "Stop")
    notebook.wait_for_cell(1)
    expect_state(notebook.output(0).locator("nbcluster-panel:has(img) .nbc-panel"), "stopped")
    assert_held_at(notebook, steps)


def test_a_captured_cell_blocks_and_keeps_its_panel_for_later(notebook):
    start(notebook, "%%capture held\n%%cluster\nmodel, history = train(2)", REPORT, "held.show()")
    expect(notebook.output(1)).to_contain_text(f"2 epochs, {2 * STEPS} steps")
    expect_state(notebook.output(2).locator(".nbc-panel"), "finished")
    expect(notebook.output(0)).to_be_empty()


def test_a_background_run_is_steered_by_its_panel_and_spares_a_rebound_name(notebook):
    panel = start(notebook, f"%%cluster --background\n{ENDLESS}", "history = 'mine'")
    notebook.wait_for_cell(1)
    expect_chart_to_move(panel)
    steps = pause(panel)
    click(panel, "Stop")
    expect_state(notebook.output(0).locator("nbcluster-panel:has(img) .nbc-panel"), "stopped")
    assert_held_at(notebook, steps)
    assert notebook.evaluate("history") == "mine"
    notebook.run(1)
    expect(notebook.output(1)).to_contain_text("did not overwrite history")


def test_compare_overlays_runs_and_is_saved_as_a_picture(notebook):
    runs = (
        f"%%cluster --name {name}\ntrain(2, {rate});" for name, rate in (("a", 0.01), ("b", 0.1))
    )
    start(notebook, *runs, "%cluster compare a b")
    comparison = notebook.output(2).locator(".nbc-panel")
    lines = comparison.locator("[data-title='epoch_loss (train)'] .nbc-legend .nbc-entry")
    expect(lines).to_have_text([re.compile("^a"), re.compile("^b")])
    comparison.get_by_label("a", exact=True).uncheck()
    expect(lines).to_have_text([re.compile("^b")])
    (output,) = notebook.saved_outputs(2)
    assert set(output.data) == {"text/plain", "text/html", "image/png"}


def test_a_sweep_is_sorted_and_stopped_from_its_panel(notebook):
    cell = (
        "%%cluster --sweep rate=0.,0.05,1e-4,2e-4,3e-4 --metric loss\nmodel, _ = train(9999, rate)"
    )
    panel = start(notebook, cell, "print('chosen', rate)")
    rows = panel.locator("[data-trial]")
    first, second, third, fourth, fifth = (
        panel.locator(f"[data-trial='{n}']") for n in range(1, 6)
    )
    lines = panel.locator("[data-title='epoch_loss (train)'] .nbc-entry")
    expect(lines).to_have_count(2)
    click(panel, "Stop trial 3")
    expect_state(third, "skipped")
    click(panel, "Stop trial 1")
    expect_state(first, "stopped")
    expect_state(fourth, "running")
    expect(lines).to_have_count(3)
    first.get_by_role("checkbox").uncheck()
    expect(lines).to_have_text([re.compile("#2"), re.compile("#4")])

    def expect_order(*numbers):
        expect(rows).to_have_text([re.compile(f"^#{number}") for number in numbers])

    click(panel, "rate")
    expect_order(1, 3, 4, 5, 2)
    click(panel, "rate")
    expect_order(2, 5, 4, 3, 1)
    click(panel, "Stop all")
    expect(notebook.output(1)).to_contain_text("chosen 0.05")
    expect_state(panel, "stopped")
    expect_state(fifth, "skipped")
    expect(second).to_contain_text("best")
    click(panel, "loss")
    # A trial that is stopped within an epoch has a loss of chance, so 1 and 4 may go either way.
    expect_order(*notebook.evaluate("[row['trial'] for row in sweep.table()]"))
    [saved] = [output.data for output in notebook.saved_outputs(0) if "data" in output]
    assert "image/png" in saved
    assert "skipped" in saved["text/html"]


def test_a_queued_run_shows_its_place_and_can_leave_the_line(notebook):
    first = start(notebook, f"%%cluster --background\n{ENDLESS}", "%%cluster\n1")
    second = notebook.output(1).locator(".nbc-panel")
    expect_state(second, "queued", "place 1 of 1 in line")
    click(second, "Stop")
    expect_state(second, "stopped")
    expect(notebook.output(1)).to_contain_text("its cell never ran")
    expect_state(first, "running")

    notebook.run(1)
    expect_state(second, "queued")
    notebook.interrupt()
    expect(notebook.output(1)).to_contain_text("KeyboardInterrupt: The run has left the line")
    expect(notebook.output(1)).not_to_contain_text("will come back")


def test_the_sidebar_steers_a_waiting_cell(notebook):
    panel = start(notebook, f"%%cluster --name side --step\n{ENDLESS}", REPORT)
    sidebar = open_sidebar(notebook)
    run = sidebar.get_by_role("region", name="Running").locator(".nbc-run")
    expect_state(run, "paused", "epoch 1/10,000 done")
    workers = sidebar.locator(".nbc-worker")
    expect(workers).to_have_text([re.compile(r"side.*GPU.*CPU\d+%Memory[\d.]+ .iB of")] * 2)
    run.get_by_label("Learning rate").fill("0.001")
    apply(run, "Epochs", "many")
    expect(run.get_by_role("alert")).to_contain_text("must be a whole number")
    click(run, "Step")
    expect_state(run, "paused", "epoch 2/10,000 done")
    click(run, "Resume")
    expect_state(panel, "running")
    steps = pause(panel, run)
    expect_state(run, "paused")
    click(run, "Stop")

    expect(notebook.page.locator(".Toastify")).to_contain_text("side in test.ipynb stopped after")
    assert_held_at(notebook, steps)
    assert notebook.evaluate("float(model.optimizer.learning_rate)") == pytest.approx(0.001)
    click(sidebar, "Logs of side")
    expect(notebook.page.locator(".jp-DirListing-content")).to_contain_text("train")


def test_the_queue_the_status_bar_and_the_palette(notebook):
    cells = (f"%%cluster --background --name {name}\n{ENDLESS}" for name in ("first", "second"))
    panel = start(notebook, *cells)
    page = notebook.page
    status = page.locator(".nbc-status-item")
    expect(status).to_contain_text(re.compile(r"first · epoch \d+/10,000"))
    status.click()
    queue = page.locator(".nbc-sidebar").get_by_role("region", name="Queue")
    expect_state(queue.locator(".nbc-run"), "queued", "second")
    click(queue, "Stop")
    expect(queue).to_be_hidden()

    for label, state in (("Pause", "paused"), ("Resume", "running"), ("Stop", "stopped")):
        notebook.command("apputils:activate-command-palette")
        page.keyboard.type(f"{label} Cluster Run")
        page.locator(f".lm-CommandPalette-item[data-command='nbcluster:{label.lower()}']").click()
        expect_state(panel, state)
        expect_state(status, state)


def test_the_palettes_resume_ends_stepping_and_a_long_name_fits_the_status_bar(notebook):
    panel = start(notebook, f"%%cluster --step --name {'long' * 25}\n{ENDLESS}")
    status = notebook.page.locator(".nbc-status-item")
    expect_state(status, "paused")
    assert status.bounding_box()["width"] < 500
    notebook.command("nbcluster:resume")
    expect_state(status, "running")
    assert notebook.page.evaluate("jupyterapp.commands.isEnabled('nbcluster:resume')")
    expect_chart_to_move(panel)


def test_a_failure_is_notified_as_text(notebook):
    start(notebook, "%%cluster --name doomed\nraise ValueError('<img src=x>')")
    toasts = notebook.page.locator(".Toastify")
    expect(toasts).to_contain_text("doomed in test.ipynb failed. ValueError: <img src=x>")
    notebook.wait_for_cell(0)


def test_the_toggle_adds_and_removes_the_magic_and_keeps_its_flags(notebook):
    notebook.set_cells("a = 1", "%%cluster -n 2\nb = 2")
    toggle = notebook.page.locator(
        ".jp-cell-toolbar [data-command='nbcluster:toggle-cell']:visible"
    )
    for index, sources in enumerate(
        [("%%cluster\na = 1", "a = 1"), ("b = 2", "%%cluster -n 2\nb = 2")]
    ):
        notebook.cell(index).locator(".cm-content").click()
        for source in sources:
            toggle.click()
            expect(toggle).to_have_attribute("aria-pressed", str("%%" in source).lower())
            assert notebook.source(index) == source


def test_a_cluster_cell_is_highlighted_as_python(notebook):
    code = "for n in range(3):\n    print('text', 1.5)  # note"
    notebook.set_cells(code, f"%%cluster -n 2 --logdir logs/\n{code}")
    expect(notebook.cell(1).locator(".nbc-magic-line")).to_contain_text("%%cluster")
    markup = "(lines) => lines.slice(-2).map((line) => line.innerHTML)"
    lines = [notebook.cell(index).locator(".cm-line") for index in (0, 1)]
    for cell in lines:
        expect(cell.last.locator("span", has_text="# note")).to_be_attached()
    assert lines[0].evaluate_all(markup) == lines[1].evaluate_all(markup)


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("%cluster disc", "%cluster disconnect"),
        ("%%cluster --strategy=mi", "%%cluster --strategy=mirrored"),
    ],
)
def test_tab_completes(notebook, typed, completed):
    notebook.set_cells("")
    editor = notebook.cell(0).locator(".cm-content")
    editor.click()
    notebook.page.keyboard.type(typed)
    notebook.page.keyboard.press("Tab")
    notebook.page.locator(".jp-Completer-item").click()
    expect(editor).to_have_text(completed)


def test_a_comparison_follows_runs_that_have_just_begun(notebook):
    panel = start(notebook, f"%%cluster --background --name new\n{ENDLESS}", "%cluster compare new")
    comparison = notebook.output(1).locator(".nbc-panel")
    expect(comparison.locator("[data-title='epoch_loss (train)']")).to_be_visible()
    expect(comparison.locator(".nbc-compared")).to_contain_text("running")
    click(panel, "Stop")
    expect(comparison.locator(".nbc-compared")).to_contain_text("stopped")
    expect(notebook.output(1).locator("img")).to_be_attached()


def test_the_dashboard_link_opens_dasks_live_charts(notebook):
    with notebook.page.context.expect_page() as opened:
        click(open_sidebar(notebook), "Dashboard")
    with opened.value as dashboard:
        dashboard.wait_for_url(notebook.evaluate("nbcluster.current().client.dashboard_link") + "*")
        expect(dashboard.locator("canvas").first).to_be_attached()
