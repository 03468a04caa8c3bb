from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.notebook.browser import SETUP
from tests.support import wait_until
from tests.support.browser import TIMEOUT_SECONDS, Notebook, chromium_page, jupyter_lab, new_page


@pytest.fixture(scope="package")
def warm_notebook(tmp_path_factory):
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab, chromium_page() as page:
        notebook = Notebook(page, lab, cells=[SETUP, "%%cluster\ntrain(1);"])
        notebook.run_all()
        notebook.wait_for_cell(1)
        assert notebook.evaluate("nbcluster.current().runs()[0].state") == "finished"
        yield notebook


@pytest.fixture
def notebook(warm_notebook):
    yield warm_notebook
    # A test that failed must not leave the next one waiting behind its run.
    warm_notebook.interrupt()
    runs = "getattr(nbcluster.current(), 'runs', list)()"
    warm_notebook.evaluate(f"[run.stop() for run in {runs}]")
    wait_until(lambda: warm_notebook.evaluate(f"all(run.state.ended for run in {runs})"))
    warm_notebook.command("apputils:dismiss-notification")


@pytest.fixture
def guest(notebook, request):
    """Opens another notebook, in a page and a kernel of its own, on the warm kernel's cluster."""
    address = notebook.evaluate("nbcluster.current().client.scheduler.address")
    name = request.node.originalname[:40]

    def open_notebook(*cells, app=f"lab/workspaces/{name}/tree", prepare=lambda page: None):
        prepare(page := stack.enter_context(new_page(notebook.page.context.browser)))
        setup = f"%load_ext nbcluster\n%cluster connect {address} --user guest\nimport nbcluster"
        opened = Notebook(page, notebook.lab, f"{name}.ipynb", [setup, *cells], app)
        stack.callback(opened.shut_down_kernel)
        return opened

    with ExitStack() as stack:
        yield open_notebook
    notebook.evaluate("get_ipython().run_line_magic('cluster', 'stop --all')")
