"""Whose code a file is."""

import sys
from types import SimpleNamespace

from nbcluster.trainer.core.tracebacks import is_the_users


def test_a_framework_is_not_the_users_wherever_it_lies(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(__file__="/src/keras/__init__.py"))
    assert not is_the_users("/src/keras/src/layers/layer.py")
    assert is_the_users("/src/keras_models.py")
