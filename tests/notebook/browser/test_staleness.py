"""No view outlives the truth: reloads, closed pages, slow scripts, and kernels that end."""

import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.notebook.browser import ENDLESS, LOOP, assert_held_at, pause
from tests.support import wait_until
from tests.support.browser import (
    click,
    expect_chart_to_move,
    expect_state,
    open_sidebar,
    start,
)

pytestmark = pytest.mark.browser

SLOW_LINK = {"offline": False, "latency": 40}
SLOW_LINK |= dict.fromkeys(("downloadThroughput", "uploadThroughput"), 10e6 / 8)
# Widgets' scripts are imported from blobs. anywidget gives up on one after 2 s.
SLOW_SCRIPTS = """
const Plain = Blob;
window.scriptSizes = [];
window.Blob = class extends Plain {
  constructor(parts, options) {
    const isScript = options?.type === "text/javascript";
    if (isScript) scriptSizes.push(parts[0].length);
    const delay = "await new Promise((go) => setTimeout(go, 2300));";
    super(isScript ? [delay, ...parts] : parts, options);
  }
};
"""


def texts(outputs):
    return "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain") or output.get("evalue")
        for output in outputs
    )


@pytest.mark.parametrize(
    "saved", [pytest.param("during the run", marks=pytest.mark.wide), "before the run"]
)
def test_a_reload_on_a_slow_link_gets_the_panel_and_all_later_output(notebook, saved):
    first = f"%%cluster\nprint('before')\n{ENDLESS}\nprint('after')"
    second = "%%cluster --name later\nprint('next cell')\nraise ValueError('no luck')"
    notebook.set_cells(first, second, *(f"# cell {number}" for number in range(28)))
    notebook.save()
    notebook.run_all()
    panel = notebook.output(0).locator(".nbc-panel")
    expect_chart_to_move(panel)
    if saved == "during the run":
        notebook.save()
    network = notebook.page.context.new_cdp_session(notebook.page)
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", SLOW_LINK)
    try:
        notebook.reload()
        expect_chart_to_move(panel)
    finally:
        network.detach()
    expect(notebook.page.locator(".nbc-status-item")).to_contain_text("epoch")
    steps = pause(panel)
    click(panel, "Stop")

    expect_state(notebook.output(0).locator("nbcluster-panel:has(img) .nbc-panel"), "stopped")
    expect(notebook.output(1)).to_contain_text("ValueError: no luck")
    assert_held_at(notebook, steps)
    expect(notebook.output(0).locator("[data-mime-type$=stdout]").last).to_contain_text("after")
    picture, *streams = notebook.saved_outputs(0)
    assert set(picture.data) == {"text/plain", "text/html", "image/png"}
    # On a busy machine, advice about the network may come between them.
    assert "".join(each.text for each in streams if each.name == "stdout") == "before\nafter\n"
    assert re.search("(?s)later: failed.*next cell.*no luck", texts(notebook.saved_outputs(1)))


def test_a_run_that_ends_while_the_page_is_closed_replaces_the_earlier_output(notebook):
    gate, done = (notebook.lab.folder / name for name in ("gate", "done"))
    gate.touch()
    cell = (
        f"%%cluster\nimport os\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        "model, history = train(epochs)\nprint('trained for', epochs)"
    )
    notebook.evaluate("globals().update(epochs=1)")
    panel = start(notebook, cell, "open('done', 'w').close()")
    notebook.wait_for_cell(1)
    assert "trained for 1" in texts(notebook.saved_outputs(0))

    notebook.evaluate("globals().update(epochs=3)")
    gate.unlink()
    done.unlink()
    notebook.run_all()
    expect_state(panel, "running")
    notebook.page.goto("about:blank")
    gate.touch()
    wait_until(done.exists)
    notebook.open()
    expect_state(panel, "finished", "3 epochs")
    saved = texts(notebook.saved_outputs(0))
    assert re.search("(?s)finished · 3 epochs.*trained for 3", saved)
    assert "trained for 1" not in saved


def test_without_the_extension_a_slow_script_is_loaded_once_and_misses_nothing(guest):
    def prepare(page):
        page.route("**/lab/extensions/nbcluster/**", lambda route: route.abort())
        page.add_init_script(SLOW_SCRIPTS)

    notebook = guest(f"%%cluster --step\n{LOOP}", "%%cluster\n1", prepare=prepare)
    notebook.run_all()
    panel = notebook.output(1).locator(".nbc-panel")
    expect_state(panel, "paused", "epoch 1/")
    click(panel, "Step")
    expect_state(panel, "paused", "epoch 2/")
    click(panel, "Stop")
    expect_state(panel, "stopped")
    expect_state(notebook.output(2).locator(".nbc-panel"), "finished")
    sizes = sorted(notebook.page.evaluate("scriptSizes"))
    assert (len(sizes), sizes[-2] < 2000) == (3, True)

    notebook.run(1)
    expect_state(panel, "paused")
    notebook.restart_kernel()
    expect_state(panel, "unknown", "%cluster attach run-")
    expect(panel.get_by_role("button", name="Stop")).to_be_hidden()


def test_a_panel_without_its_kernel_says_so_and_attaches(guest):
    notebook = guest(f"%%cluster --step --name long\n{LOOP}")
    notebook.run_all()
    panel = notebook.output(1).locator(".nbc-panel")
    expect_state(panel, "paused")
    notebook.restart_kernel()
    expect_state(panel, "unknown", "lost its kernel")
    expect(panel.get_by_role("button", name="Stop")).to_be_hidden()
    click(panel, "Attach")
    attached = notebook.output(2).locator(".nbc-panel")
    expect_state(attached, "paused", "epoch 1/")

    notebook.save()
    notebook.shut_down_kernel()
    expect_state(attached, "unknown")
    notebook.reload()
    expect(notebook.output(2)).to_contain_text("long was in progress at")
    expect(notebook.output(2)).not_to_contain_text("widget")
    click(notebook.output(2), "Attach")
    attached = notebook.output(3).locator(".nbc-panel")
    expect_state(attached, "paused")

    click(open_sidebar(notebook), "Disconnect")
    dialog = notebook.page.locator(".jp-Dialog")
    expect(dialog).to_contain_text("1 run in progress will go on there")
    click(dialog, "Disconnect")
    expect_state(attached, "detached", "no longer follows")
    notebook.wait_for_cell(3)
    assert "long: detached" in texts(notebook.saved_outputs(3))
    click(attached, "Attach")
    click(notebook.output(4), "Stop")
    expect_state(notebook.output(4).locator(".nbc-panel"), "stopped")


def test_the_sidebar_connects_behind_a_failing_cell_and_outlives_its_scheduler(guest):
    failing = "import os, time\nwhile not os.path.exists('fail'): time.sleep(0.05)\n1 / 0"
    notebook = guest(failing, f"%%cluster --background --step --name left\n{LOOP}")
    sidebar = open_sidebar(notebook)
    notebook.run(1)
    sidebar.get_by_label("Scheduler").fill("missing'); 1/0 #.json")
    notebook.command("nbcluster:connect", wait=False)
    (notebook.lab.folder / "fail").touch()
    expect(sidebar.get_by_role("alert")).to_contain_text("Cannot read missing'); 1/0 #.json")

    sidebar.get_by_label("Scheduler").fill("")
    sidebar.get_by_role("textbox", name="Workers").fill("1")
    click(sidebar, "Connect")
    expect(sidebar.locator(".nbc-worker")).to_have_count(1)
    notebook.evaluate("globals().update(nbcluster=__import__('nbcluster'))")
    notebook.run(2)
    row = sidebar.locator(".nbc-run")
    expect_state(row, "paused")
    psutil.Process(
        notebook.evaluate("nbcluster.current()._session.nodes._scheduler.process.pid")
    ).kill()
    expect_state(row, "detached", "is not answering")
    expect_state(notebook.output(2).locator(".nbc-panel"), "detached")
    click(sidebar, "Connect")
    expect(sidebar.locator(".nbc-worker")).to_have_count(1)
    expect(notebook.page.locator(".jp-NotebookPanel")).not_to_contain_text("CommClosedError")
    click(sidebar, "Disconnect")
    expect(sidebar.get_by_role("button", name="Connect", exact=True)).to_be_enabled()
    assert notebook.evaluate("nbcluster.current()") is None


def test_the_panel_and_the_sidebar_in_notebook_7(guest):
    notebook = guest(f"%%cluster --step\n{LOOP}\nprint('ended at', epoch)", app="notebooks")
    notebook.run_all()
    panel = notebook.output(1).locator(".nbc-panel")
    expect_state(panel, "paused", "epoch 1/")
    notebook.reload()
    click(panel, "Step")
    expect_state(panel, "paused", "epoch 2/")
    click(open_sidebar(notebook), "Stop")
    expect_state(panel, "stopped")
    expect(notebook.output(1)).to_contain_text("ended at 1")


def test_a_cluster_cell_loads_nbcluster_by_itself(guest):
    notebook = guest("%%cluster --help\n1")
    notebook.run(1)
    expect(notebook.output(1)).to_contain_text("usage: %%cluster")
