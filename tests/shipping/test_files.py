"""Files and modules beside the notebook. The workers run in other folders."""

import sys

import dask.config
import pytest

from nbcluster import ClusterError, RemoteError
from tests.support import notices, wait_until

LISTING = (
    "import os; listing = sorted(os.path.join(d, f)[2:] for d, _, fs in os.walk('.') for f in fs)"
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_a_file_that_the_notebook_lacks_too_is_not_blamed_on_sending(cells):
    with pytest.raises(RemoteError, match=r"not in the notebook's folder, .*notebook, either"):
        cells.remote("open('absent.csv')")


def test_the_files_that_a_cell_names_and_no_others(cells, folder):
    named = [
        "mes données/été 1.csv",
        "part-1.txt",
        "by/function.txt",
        "by/path.txt",
        "by/column.txt",
    ]
    write(folder, dict.fromkeys([*named, "secret.txt", "data/private.txt", "by/other.txt"], "x"))
    cells.local("""
        import pandas as pd, pathlib
        path, frame, record = (
            pathlib.Path("by") / "path.txt",
            pd.DataFrame({"f": ["by/column.txt"]}),
            {"data": 1},
        )
        def load(): return open("./by/function.txt").read()
    """)
    cells.remote(f"""
        "mes données", f"part-{{1}}.txt", load(), path, frame, record["data"]
        {LISTING}
    """)
    assert cells["listing"] == sorted(named)


def test_a_path_above_the_folder_is_read_but_never_written(cells, folder):
    write(folder, {"../inputs/in.txt": "above"})
    run = cells.remote("""
        text = open("../inputs/in.txt").read()
        open("../escaped.txt", "w").close()
    """)
    assert cells["text"] == "above"
    assert not (folder.parent / "escaped.txt").exists()
    assert "../escaped.txt is outside" in notices(run)
    assert (run.logdir / "files/escaped.txt").exists()


def test_a_link_does_not_lead_a_write_outside(cells, folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    run = cells.remote("open('link/out.txt', 'w').close()")
    assert not list((tmp_path / "elsewhere").iterdir())
    assert "outside the notebook's folder" in notices(run)


def test_upload_sends_what_the_cell_does_not_spell_out(cells, folder):
    write(folder, {"hidden file.txt": "found"})
    source = "text = open('txt.elif neddih'[::-1]).read()"
    with pytest.raises(RemoteError, match=r"add `--upload 'hidden file\.txt'`"):
        cells.remote(source)
    cells.remote(source, upload="hidden file.txt")
    assert cells["text"] == "found"
    with pytest.raises(ClusterError, match="there is no 'typo'"):
        cells.start("", upload="typo")


def test_edits_and_deletions_are_followed(cells, folder):
    source = "import glob; texts = [open(name).read() for name in sorted(glob.glob('*.txt'))]"
    write(folder, {"a.txt": "one", "b.txt": "two"})
    cells.remote(source)
    write(folder, {"a.txt": "uno"})
    (folder / "b.txt").unlink()
    cells.remote(source)
    assert cells["texts"] == ["uno"]


# The cell takes pytest's filters along, and older Keras sets this off whenever it saves.
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_written_files_arrive_once_and_every_rank_reads_them_back(cells, folder):
    write(folder, {"log.txt": "before\n", "out/keep": ""})
    run = cells.remote("""
        import keras, numpy as np
        with open("log.txt", "a") as file:
            file.write("during\\n")
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callbacks = [
            keras.callbacks.ModelCheckpoint("ckpt/{epoch}.keras"),
            keras.callbacks.CSVLogger("out/log.csv"),
        ]
        model.fit(np.ones((4, 1)), np.ones(4), epochs=2, callbacks=callbacks, verbose=0)
        model.save("out/model.keras")
        print(keras.saving.load_model("out/model.keras").count_params())
    """)
    assert run.logs(0) == run.logs(1) == "2\n"
    assert notices(run) == ""
    assert (folder / "log.txt").read_text() == "before\nduring\n"
    assert len((folder / "out/log.csv").read_text().splitlines()) == 3
    assert sorted(path.name for path in (folder / "ckpt").iterdir()) == ["1.keras", "2.keras"]
    saved = cells["keras"].saving.load_model(folder / "out/model.keras")
    assert saved.get_weights()[0] == cells["model"].get_weights()[0]


def test_files_written_before_an_error_still_arrive(cells, folder):
    with pytest.raises(RemoteError):
        cells.remote("open('checkpoint', 'w').close(); raise ValueError")
    assert (folder / "checkpoint").exists()


def test_a_file_that_the_cell_never_saw_is_not_lost(cells, folder):
    write(folder, {"named.csv": "old\n", "hidden": "old\n"})
    cells.local("""
        def log(name):
            with open(f"{name}.csv", "a") as file:
                file.write("new\\n")
    """)
    run = cells.remote("log('named'); open('neddih'[::-1], 'a').close()")
    assert (folder / "named.csv").read_text() == "old\nnew\n"
    assert (folder / "hidden.1.bak").read_text() == "old\n"
    assert "is now hidden.1.bak" in notices(run)


def test_a_callback_brings_its_file_and_a_resolved_path_comes_home(cells, folder):
    write(folder, {"log.csv": "old\n"})
    cells.local("import keras; logger = keras.callbacks.CSVLogger('log.csv', append=True)")
    cells.remote("""
        import pathlib
        path = pathlib.Path(logger.filename).resolve()
        text = path.read_text()
    """)
    assert (cells["text"], cells["path"]) == ("old\n", folder / "log.csv")


def test_deletions_come_back_unless_the_file_has_changed(cells, folder):
    write(folder, {"backup/a": "1", "edited": "1", "unsent": "1"})
    source = "import os, shutil; list(__import__('nbcluster').epochs(2))\n"
    run = cells.start(source + "shutil.rmtree('backup'); os.remove('edited')", step=True)
    wait_until(lambda: run.state == "paused")
    write(folder, {"edited": "2"})
    run.resume()
    run.result()
    assert sorted(path.name for path in folder.iterdir()) == ["edited", "unsent"]


def test_a_folder_over_the_limit_is_refused_by_name(cells, folder):
    write(folder, {"images/a": "x" * 2_000_000})
    with (
        dask.config.set({"nbcluster.ship.limit": "1 MB"}),
        pytest.raises(ClusterError, match="'images'"),
    ):
        cells.start("root = 'images'")


def test_modules_beside_the_notebook_also_after_an_edit(cells, folder):
    write(
        folder,
        {
            "my_tools/__init__.py": "from .inner import Thing\n",
            "my_tools/inner.py": "import my_base\nclass Thing:\n  value = lambda _: my_base.VALUE",
            "my_base.py": "VALUE = 1\n",
        },
    )
    try:
        cells.local("from my_tools import Thing")
        cells.remote("thing = Thing(); first = thing.value()")
        write(folder, {"my_base.py": "VALUE = 2\n"})
        cells.remote("second = thing.value()")
        assert (cells["first"], cells["second"], type(cells["thing"])) == (1, 2, cells["Thing"])
    finally:
        for name in ("my_tools", "my_tools.inner", "my_base"):
            sys.modules.pop(name, None)


def test_settings_changed_in_an_own_module_travel_both_ways(cells, folder):
    module = """
RATE, DEPTH, SIZES, OPTIONS = 0.1, 2, {"hidden": 1}, {"name": "file"}
class Config:
    epochs = 1
def read():
    return RATE, DEPTH, SIZES["hidden"], OPTIONS["name"], Config.epochs
"""
    write(folder, {"my_config.py": module})
    try:
        cells.local("""
            import my_config
            from my_config import OPTIONS, Config
            my_config.RATE = 0.5
            my_config.SIZES["hidden"] = 8
            OPTIONS["name"], Config.epochs = "cell", 3
        """)
        cells.remote("OPTIONS; seen = my_config.read(); my_config.DEPTH = 4")
        assert cells["seen"] == (0.5, 2, 8, "cell", 3)
        assert cells["my_config"].DEPTH == 4
    finally:
        sys.modules.pop("my_config")
