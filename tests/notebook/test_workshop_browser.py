"""The teacher's view in real JupyterLab."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import nbcluster
from tests.cli.test_workshop import TRAINING
from tests.support import wait_until
from tests.support.browser import TIMEOUT_SECONDS, Notebook, chromium_page, click, jupyter_lab
from tests.support.served import Served

pytestmark = pytest.mark.browser

PATIENTLY = {"timeout": TIMEOUT_SECONDS * 1000}
CELLS = [
    "%load_ext nbcluster\n%cluster connect cluster.json --user teacher",
    "%cluster status --all",
    "%cluster stop --all",
]


def test_the_view_follows_the_room_after_its_cell_has_ended(folder):
    with ExitStack() as stack:
        served = Served(stack, folder)
        scheduler = served.serve()
        served.join()
        scheduler.says("there are 1")
        students = [
            stack.enter_context(nbcluster.connect(served.file, user=user))
            for user in ("ana", "<b>bo")
        ]
        lab = stack.enter_context(jupyter_lab(folder))
        notebook = Notebook(stack.enter_context(chromium_page()), lab, cells=CELLS)
        for index in (0, 1):
            notebook.run(index)
            notebook.wait_for_cell(index)
        view = notebook.output(1)
        expect(view).to_contain_text("0 of 1 worker busy", **PATIENTLY)

        for student in students:
            student.submit(TRAINING.replace("verbose=0", "verbose=0, validation_split=0.2"))
        expect(view.locator("tr", has_text="<b>bo/run-")).to_contain_text("queued", **PATIENTLY)
        curves = view.locator("tr", has_text="ana/run-1").locator("svg path")
        expect(curves).to_have_count(2, **PATIENTLY)
        drawn = curves.first.get_attribute("d")
        expect(curves.first).not_to_have_attribute("d", drawn, **PATIENTLY)

        click(view, "Stop ana/run-1")
        click(notebook.page.locator(".jp-Dialog"), "Stop")
        expect(view.locator("tr", has_text="ana/run-1")).to_contain_text("stopped", **PATIENTLY)
        sweep = students[0].submit("rate", sweep={"rate": [1, 2, 3]}, name="tune")
        expect(view).to_contain_text("sweep: 1 queued", **PATIENTLY)
        click(view, "Stop ana/tune")
        click(notebook.page.locator(".jp-Dialog"), "Stop")
        wait_until(sweep._standings.ended.is_set)

        notebook.run(2)
        expect(view).to_contain_text("0 runs in progress, 0 in line, 3 ended", **PATIENTLY)
        notebook.save()
        saved = notebook.path.read_text()
        assert "3 ended" in saved
        assert not served.leaks(saved)
