"""Which modules are the user's own."""

import site
import sys

import pytest

from nbcluster.shipping.modules import own_modules

INSTALLED = {"thing-1.dist-info/RECORD": "thing/__init__.py,,\n"}
COMPILED = {"thing-1.dist-info/RECORD": "thing/__init__.py,,\nthing/fast.so,,\n"}
CASES = {
    "another environment": ("other/lib/site-packages", {}, False),
    "the system's": ("usr/lib/dist-packages", {}, False),
    "pip install --target": ("libraries", INSTALLED, False),
    "compiled, beside the notebook": ("notebook/libraries", COMPILED, False),
    "plain, beside the notebook": ("notebook/libraries", INSTALLED, True),
    "editable": ("project/src", {}, True),
    "editable, by setuptools": ("project", {"thing.egg-info/SOURCES.txt": "thing/"}, True),
    "among installed ones": ("project", {"other-1.dist-info/RECORD": "other.py,,\n"}, True),
}


@pytest.mark.parametrize(("place", "metadata", "travels"), CASES.values(), ids=CASES)
def test_a_package_that_a_pth_file_leads_to(tmp_path, monkeypatch, place, metadata, travels):
    root = tmp_path / place
    for name, text in ({"thing/__init__.py": ""} | metadata).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (tmp_path / "extra.pth").write_text(str(root))
    monkeypatch.setattr(sys, "path", list(sys.path))
    site.addsitedir(tmp_path)
    assert bool(own_modules(["thing"], tmp_path / "notebook").files) == travels
