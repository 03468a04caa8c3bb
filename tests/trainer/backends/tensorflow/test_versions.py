"""Versions that the overrides were not tested with."""

import subprocess
import sys


def test_an_untested_keras_version_is_refused():
    script = (
        "import keras; keras.__version__ = '3.99.0'; import nbcluster.trainer.backends.tensorflow"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 1
    assert "pip install 'keras==3.16.*'" in ended.stderr
