"""Versions that the overrides were not tested with."""

import re

import pytest

from nbcluster.trainer import backends


def test_an_untested_keras_version_is_refused(monkeypatch):
    monkeypatch.setattr("keras.__version__", "3.99.0")
    with pytest.raises(SystemExit, match=re.escape("pip install 'keras==3.16.*'")):
        backends.load("tensorflow")
