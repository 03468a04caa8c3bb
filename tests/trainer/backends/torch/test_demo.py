import re

import nbformat
import pytest

from tests.support import ROOT, Kernel

pytestmark = [pytest.mark.torch, pytest.mark.timeout(1200)]

DEMO = ROOT / "demo_notebooks" / "pytorch_language_model.ipynb"


@pytest.mark.wide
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


@pytest.mark.wide
def test_a_chat_model_is_tuned_with_lora_through_a_killed_worker(folder, monkeypatch):
    """On workers of its own. The notebook ends by checking what the model answers."""
    monkeypatch.setattr("tests.support.PATIENCE", 600)
    cells = nbformat.read(DEMO.with_name("trainer_lora.ipynb"), as_version=4).cells
    with Kernel(folder) as kernel:
        for source in (cell.source for cell in cells if cell.cell_type == "code"):
            reply = kernel.run(source)
            print(reply.stdout, reply.stderr)
            assert "find_unused_parameters" not in reply.stderr
        said = kernel.value("[getattr(e, 'text', '') for e in run._tracker.events_from(0)]")
        assert any(re.search("was lost.* after epoch 1", text) for text in said), said
        assert kernel.value("len(run.scalars['train/batch_loss'])") == 12
    assert (folder / "velmora" / "adapter_model.safetensors").exists()
    stored = (path.stat().st_size for path in (folder / "logs").rglob("*"))
    assert max(stored) < 50e6
