"""Notebooks in the style of Keras's tutorials. Each ends by checking what it trained."""

import nbformat
import pytest

from tests.support import ROOT, in_ci

pytestmark = pytest.mark.lessons

TUTORIALS = ROOT / "demo_notebooks" / "tutorials"
NAMES = ["image_folder", "text", "tabular", "transfer_learning", "autoencoder", "gan"]


@pytest.mark.parametrize("name", in_ci(NAMES, "text"))
def test_it_runs_with_only_the_magic_added(kernel, name):
    notebook = nbformat.read(TUTORIALS / f"{name}.ipynb", as_version=4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(source.startswith("%%cluster\n") for source in sources) == 1
    assert "assert " in sources[-1]
    kernel.run("import random; random.seed(0)")
    for source in sources:
        assert "nbcluster:" not in kernel.run(source).stderr
