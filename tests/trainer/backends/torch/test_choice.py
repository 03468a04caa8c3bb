"""Which framework a cell gets."""

import ast
import sys

import pytest

from nbcluster.client.options import RunOptions
from nbcluster.client.submit.frameworks import framework_for, keras_backend
from nbcluster.client.submit.shipment import Shipment
from tests.support import Cells

pytestmark = pytest.mark.torch

BOTH = "import keras, torch"
CASES = [
    ("", "import torch", "torch"),
    ("", "from transformers import Trainer", "torch"),
    ("", "import accelerate", "torch"),
    ("", "import helpers", "torch"),
    ("import keras; from torch import nn", "nn.Linear(1, 1)", "torch"),
    (f"{BOTH}; x = [torch.ones(1)]", "print(x)", "torch"),
    (f"{BOTH}\nclass Net(torch.nn.Module): pass", "Net()", "torch"),
    (f"{BOTH}\ndef f(): return torch.ones(1)", "f()", "torch"),
    (f"{BOTH}\ndef f(loss): loss.backward()", "keras.datasets; f(torch.ones(1))", "torch"),
    (f"{BOTH}; rows = torch.utils.data.DataLoader([1])", "keras.Model().fit(rows)", "tensorflow"),
    (BOTH, "from transformers import AutoTokenizer; keras.Model().fit()", "tensorflow"),
    (BOTH, "keras.Model()", "tensorflow"),
    (BOTH, "import numpy", "tensorflow"),
    ("import torch", "import numpy", "torch"),
    ("import keras", "torch_like = 1", "tensorflow"),
]


def chosen(earlier, cell, **flags):
    notebook = Cells(None)
    notebook.local(earlier)
    return framework_for(Shipment(ast.parse(cell), notebook, [], [], 2**30), RunOptions(**flags))


@pytest.mark.parametrize(("earlier", "cell", "framework"), CASES)
def test_it_follows_what_the_cell_reaches(folder, earlier, cell, framework):
    (folder / "helpers.py").write_text("def net():\n    import torch.nn\n")
    assert chosen(earlier, cell) == framework


ANY_BACKEND = """
import keras
class Net(keras.Model):
    def _torch_train_step(self, loss):
        import torch
        loss.backward()
Net().fit()
"""
LAB = {
    "__init__.py": "",
    "nets.py": "from .parts.dense import layer",
    "parts/dense.py": "import keras\nlayer = keras.layers.Dense",
    "port/__init__.py": "from . import loop",
    "port/loop.py": "def run(loss):\n    import torch\n    loss.backward()",
}


@pytest.mark.parametrize(
    ("earlier", "cell", "framework"),
    [
        ("", "from lab import nets", "tensorflow"),
        ("import lab.nets", "lab.nets.layer(1)", "tensorflow"),
        ("from lab import nets as renamed", "import keras; renamed.layer(1)", "tensorflow"),
        ("", "import lab.port", "torch"),
        ("from lab.port.loop import run", "import keras; run(0)", "torch"),
    ],
)
def test_a_module_counts_only_if_the_cell_reaches_it(folder, earlier, cell, framework):
    for name, source in LAB.items():
        (path := folder / "lab" / name).parent.mkdir(exist_ok=True)
        path.write_text(source)
    try:
        assert chosen(earlier, cell) == framework
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
            del sys.modules[name]


def test_a_module_that_is_imported_by_a_computed_name_counts_if_nothing_else_does(folder):
    (folder / "zoo").mkdir()
    (folder / "zoo" / "resnet.py").write_text("import torch")
    assert chosen("", "import importlib, zoo; importlib.import_module(f'zoo.{kind}')") == "torch"


def test_a_tensorflow_strategy_decides_and_none_does_not(folder):
    assert chosen("", "import torch", strategy="multiworker") == "tensorflow"
    assert chosen("", "import torch", strategy="none") == "torch"
    assert chosen("", "import keras", strategy="none") == "tensorflow"


@pytest.mark.parametrize(
    ("backend", "cell", "flags", "framework"),
    [
        ("jax", "import keras", {}, "jax"),
        ("jax", "import keras, tensorflow, torch", {}, "jax"),
        ("jax", "import tensorflow as tf; tf.keras.Model()", {}, "jax"),
        ("jax", "import tensorflow as tf; tf.GradientTape()", {}, "tensorflow"),
        ("jax", "import keras", {"strategy": "mirrored"}, "jax"),
        ("torch", "import keras", {}, "keras-torch"),
        ("torch", "import keras, torch; torch.ones(1).backward()", {}, "keras-torch"),
        ("torch", "import keras; from transformers import Trainer", {}, "torch"),
        ("torch", "import torch", {}, "torch"),
        ("jax", "from tensorflow.keras import layers", {}, "jax"),
        ("jax", ANY_BACKEND, {}, "jax"),
        ("tensorflow", ANY_BACKEND, {}, "tensorflow"),
        (
            "torch",
            "import keras, torch\nclass Trainer(keras.Model): pass\nTrainer()",
            {},
            "keras-torch",
        ),
        ("numpy", "import keras", {}, "tensorflow"),
        ("tensorflow", "import flax", {}, "jax"),
        ("tensorflow", "import optax, tensorflow, torch", {}, "jax"),
        ("tensorflow", "import jax, keras", {}, "tensorflow"),
        ("tensorflow", "import jax, keras; keras.datasets; jax.grad(abs)", {}, "jax"),
        ("tensorflow", "import keras", {"framework": "jax"}, "jax"),
        ("tensorflow", "import keras", {"framework": "torch"}, "keras-torch"),
        ("tensorflow", "import numpy", {"framework": "torch"}, "torch"),
        ("jax", "import keras", {"framework": "tensorflow", "strategy": "tpu"}, "tpu"),
        ("jax", "import keras", {"framework": "none"}, "plain"),
    ],
)
def test_keras_follows_the_notebook_unless_a_flag_decides(
    folder, monkeypatch, backend, cell, flags, framework
):
    monkeypatch.setattr("nbcluster.client.submit.frameworks.keras_backend", lambda: backend)
    assert chosen("", cell, **flags) == framework


def test_before_keras_is_imported_its_variable_decides_and_then_its_file(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras.src.backend.config", raising=False)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "")
    assert keras_backend() == "tensorflow"
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    assert keras_backend() == "torch"
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert keras_backend() == "jax"
