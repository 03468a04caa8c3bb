"""A cell's prompts in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import click, expect_state, start

pytestmark = pytest.mark.browser

CELL = """%%cluster
def look(epoch):
    breakpoint()
    return epoch
for epoch in nbcluster.epochs(1000):
    last = look(epoch + 40)
"""


def test_the_debugger_takes_commands_until_stop_is_clicked(notebook):
    panel = start(notebook, CELL, "print('last is', last)")
    box = notebook.output(0).locator(".jp-Stdin-input")
    box.fill("p epoch + 2")
    box.press("Enter")
    expect(notebook.output(0)).to_contain_text("ipdb> p epoch + 2 42")
    # The first box lingers for a moment.
    expect(box).to_have_count(1)
    expect(box).to_have_value("")
    click(panel, "Stop")
    expect_state(panel, "stopped")
    expect(notebook.output(1)).to_contain_text("last is 40")
    # A kernel cannot take the box away, so the notice asks for this.
    box.press("Enter")
    start(notebook, "print('next' * 2)")
    expect(notebook.output(0)).to_contain_text("nextnext")
