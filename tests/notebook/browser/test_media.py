"""Images, histograms and text in the panel, in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import click, expect_state, start

pytestmark = pytest.mark.browser

WRITES = """\
%%cluster --step
import nbcluster, tensorflow as tf
for epoch in nbcluster.epochs(4):
    tf.summary.image("square", tf.ones((1, 8, 8 + epoch, 3)) / 2, 10 * epoch)
    tf.summary.histogram("values", tf.range(100.0) + epoch, 10 * epoch)
    tf.summary.text("words", f"<b>epoch {epoch}</b>", 10 * epoch)
"""


def card(panel, title):
    return panel.locator(f".nbc-card[data-title='{title}']")


def test_each_kind_follows_the_run_slides_back_and_is_saved(notebook):
    panel = start(notebook, WRITES)
    square, values, words = (card(panel, title) for title in ("square", "values", "words"))
    expect(words.locator(".nbc-text")).to_have_text("<b>epoch 0</b>")
    click(panel, "Step")
    expect(words.locator(".nbc-text")).to_have_text("<b>epoch 1</b>")
    expect(square.locator("img")).to_have_js_property("naturalWidth", 9)
    expect(values).to_contain_text("100 values, 1 to 100")

    square.get_by_role("slider").press("ArrowLeft")
    click(panel, "Resume")
    notebook.wait_for_cell(0)
    expect(words.locator(".nbc-text")).to_have_text("<b>epoch 3</b>")
    expect(square.locator(".nbc-step")).to_have_text("step 0")
    expect(square.locator("img")).to_have_js_property("naturalWidth", 8)
    square.get_by_role("slider").press("End")
    expect(square.locator("img")).to_have_js_property("naturalWidth", 11)

    [saved] = notebook.saved_outputs(0)
    assert saved.data["text/html"].count("<img") == 2
    assert "&lt;b&gt;epoch 3" in saved.data["text/html"]


@pytest.mark.wide
def test_large_images_at_every_step_survive_a_reload_and_drop_no_output(notebook):
    cell = """\
%%cluster -n 1
import tensorflow as tf
noise = np.random.randint(0, 256, (1, 700, 700, 3), "uint8")
for step in nbcluster.epochs(100_000):
    tf.summary.image("noise", noise, step)
print("the end")
"""
    noise = card(panel := start(notebook, cell), "noise")
    notebook.save()
    expect(noise).to_contain_text("steps kept")
    notebook.reload()
    expect(noise).to_contain_text("700 × 700, shown reduced")  # noqa: RUF001
    for key in ["Home", *["ArrowRight"] * 10, "Home"]:
        noise.get_by_role("slider").press(key)
    expect(noise.locator("img")).to_have_attribute("alt", "noise at step 0")
    click(panel, "Stop")
    expect_state(panel, "stopped")
    expect(notebook.output(0)).to_contain_text("the end")
    expect(notebook.output(0)).not_to_contain_text("rate exceeded")


@pytest.mark.wide
def test_a_kernel_without_the_extension_attaches_and_shows_them(notebook, guest):
    def block_the_extension(page):
        page.route("**/lab/extensions/nbcluster/**", lambda route: route.abort())

    other = guest(WRITES.replace("--step", "--name shown"), prepare=block_the_extension)
    other.run_all()
    other.wait_for_cell(1)
    other.restart_kernel()
    other.set_cells(other.source(0), "%cluster attach shown")
    other.run_all()
    square = card(other.output(1), "square")
    expect(square.locator("img")).to_have_js_property("naturalWidth", 11)
    other.wait_for_cell(1)
    square.get_by_role("slider").press("Home")
    expect(square.locator("img")).to_have_js_property("naturalWidth", 8)
