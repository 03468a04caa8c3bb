"""What is read from the metadata that each kind of installer leaves."""

import pytest

from nbcluster.packages.installation import ANYWHERE, Installation

FROM_A_PATH = '{"url": "file:///build/work", "dir_info": {}}'
LINUX = "cp311-cp311-linux_x86_64"
COMPILED = "thing/__init__.py,sha256=a,1\nthing/fast.so,sha256=b,1\n"
CASES = {
    "pip": ({"INSTALLER": "pip", "WHEEL": f"Tag: {LINUX}", "RECORD": COMPILED}, True, [LINUX]),
    "a path": (
        {
            "INSTALLER": "uv",
            "WHEEL": f"Tag: {LINUX}",
            "RECORD": COMPILED,
            "direct_url.json": FROM_A_PATH,
        },
        False,
        [LINUX],
    ),
    "conda": (
        {
            "INSTALLER": "conda",
            "WHEEL": f"Tag: {LINUX}",
            "RECORD": COMPILED,
            "direct_url.json": FROM_A_PATH,
        },
        True,
        [],
    ),
    "conda, pure": (
        {"INSTALLER": "conda\n", "RECORD": "thing/__init__.py,sha256=a,1\n"},
        True,
        [ANYWHERE],
    ),
    "Debian": ({"top_level.txt": "thing\n"}, True, []),
}


def installation(folder, metadata, files=("thing/__init__.py", "thing/fast.so")):
    texts = {f"thing-1.dist-info/{name}": text for name, text in metadata.items()}
    texts["thing-1.dist-info/METADATA"] = "Name: Thing\nVersion: 1\n\nName: not this"
    for place, text in (dict.fromkeys(files, "") | texts).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(text)
    return Installation(folder / "thing-1.dist-info")


@pytest.mark.parametrize(("metadata", "is_public", "tags"), CASES.values(), ids=CASES)
def test_where_it_came_from_and_where_it_works(tmp_path, metadata, is_public, tags):
    package = installation(tmp_path, metadata).package
    assert (package.name, package.modules) == ("thing", ["thing"])
    assert (package.is_public, package.tags) == (is_public, tags)


def test_two_installers_of_one_wheel_agree(tmp_path):
    by_pip = "../../../bin/thing,sha256=c,1\nthing/__pycache__/a.pyc,,\n" + COMPILED
    by_uv = COMPILED + "thing-1.dist-info/INSTALLER,sha256=d,2\n"
    records = [by_pip, by_uv, COMPILED.replace("=b", "=z")]
    pip, uv, rebuilt = (
        installation(tmp_path / str(n), {"RECORD": text}).package.record
        for n, text in enumerate(records)
    )
    assert pip == uv != rebuilt


def test_a_backport_does_not_hide_the_standard_library(tmp_path):
    files = ["thing.py", "dataclasses.py", "company/part/__init__.py"]
    found = installation(tmp_path, {"RECORD": "".join(f"{f},,\n" for f in files)}, files)
    assert {*found.files()} == {files[0], files[2], "thing-1.dist-info/METADATA"}
    assert "company.part" in found.package.modules
