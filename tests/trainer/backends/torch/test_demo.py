import nbformat
import pytest

from tests.support import ROOT, Kernel

pytestmark = [pytest.mark.torch, pytest.mark.timeout(1200)]

DEMO = ROOT / "demo_notebooks" / "pytorch_language_model.ipynb"


def test_the_language_model_learns_its_facts(cluster, folder, monkeypatch):
    """The notebook ends by checking what it trained."""
    monkeypatch.setattr("tests.support.PATIENCE", 600)
    cells = nbformat.read(DEMO, as_version=4).cells
    first, *sources = [cell.source for cell in cells if cell.cell_type == "code"]
    with Kernel(folder) as kernel:
        kernel.run(first)
        kernel.run(f"%cluster connect {cluster.client.scheduler.address}")
        kernel.run("import random; random.seed(0)")
        for source in sources:
            reply = kernel.run(source.replace("%%cluster", "%%cluster -n 2"))
            assert "nbcluster:" not in reply.stderr
            print(reply.stdout, reply.stderr)
        assert kernel.value("len(nbcluster.current().runs()[-1].scalars['velmora/loss'])") == 24
