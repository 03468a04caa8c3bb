"""What a cell imports is on its workers, at the notebook's version."""

import json
import os
import socket

from nbcluster.packages.environment import current
from tests.packages.conftest import Notebook
from tests.support import wait_until, wheels

MAC = "--python-platform=aarch64-apple-darwin"
MAC_TAG = f"{wheels.HERE}-{wheels.HERE}-macosx_11_0_arm64"
PID = "import os; show(os.getpid())"
COUNT_BYTES = """
from nbcluster.cluster import transfer
sent, send = [], transfer._send
transfer._send = lambda s, who, missing, *more: (
    who.endswith("packages") and sent.extend(missing), send(s, who, missing, *more)
)[1]
"""


def said(reply):
    return " ".join([reply.stdout, reply.stderr, reply.traceback, str(reply.displays)])


def test_a_package_installed_after_connect_comes_with_all_that_it_has(site, ana):
    before = ana.printed(PID)
    ana.install("helper", "1.0", {"helper.py": "FACTOR = 3"})
    source = """
from importlib.resources import files
import helper
def value(): return int(files(__name__).joinpath("data/n.txt").read_text()) * helper.FACTOR
def main(): print("the command says", value())
"""
    ana.install(
        *("tool", "2.0", {"tool/__init__.py": source, "tool/data/n.txt": "14"}),
        requires=["helper>=1", "only_on_windows; sys_platform == 'win32'"],
        entry_points="[console_scripts]\nsay-it = tool:main\n",
        by_path=True,
    )
    assert "the command says 42" in ana.run("%%cluster\n!say-it").stdout
    cell = "import tool, importlib.metadata as m; show(tool.value(), m.version('tool'))"
    assert ana.printed(cell) == "42 2.0"
    assert ana.printed(PID) == before
    assert not list(site.own.glob("tool*"))


def test_an_upgrade_and_a_rebuild_reach_the_workers_and_no_other_user(site, ana, bo):
    cell = "import shared; show(shared.VALUE); del shared"
    ana.install("shared", "1.0", {"shared.py": "VALUE = 'first'; __version__ = '1.0'"})
    assert ana.printed(cell) == "first"
    assert bo.printed(cell) == "worker"
    ana.install("shared", "1.1", {"shared.py": "VALUE = 'upgraded'"})
    assert ana.printed(cell) == "upgraded"
    # The worker's own version, but not its code.
    ana.install("shared", "0.1", {"shared.py": "VALUE = 'rebuilt'"}, by_path=True)
    assert ana.printed(cell) == "rebuilt"
    assert bo.printed(cell) == "worker"
    assert (site.own / "shared.py").read_text() == "VALUE = 'worker'"

    ana.run("dask.config.set({'nbcluster.ship.packages': False})")
    try:
        assert ana.printed(cell) == "worker"
    finally:
        ana.run("dask.config.set({'nbcluster.ship.packages': True})")


def test_an_upgrade_of_what_the_kernel_has_loaded_is_pointed_out(ana):
    ana.install("loaded", "1.0", {"loaded.py": "__version__ = '1.0'"})
    ana.run("import loaded")
    ana.install("loaded", "2.0", {"loaded.py": "__version__ = '2.0'"})
    reply = ana.run("%%cluster\nprint('has', loaded.__version__)")
    assert "has 2.0" in reply.stdout
    assert "The workers use loaded 2.0, as it is now installed, but this kernel" in said(reply)


def test_equal_packages_go_once_whoever_sends_them(ana, bo):
    for notebook, times in ((ana, 1), (bo, 0)):
        notebook.install("common", "1.0", {"common.py": "VALUE = 5"})
        notebook.run(COUNT_BYTES)
        assert [notebook.printed("import common; show(common.VALUE)") for _ in "12"] == ["5", "5"]
        assert notebook.value("len(sent)") == times
        notebook.run("transfer._send = send")


def test_the_bar_names_the_packages(ana):
    ana.install("shown", "1", {"shown.py": "", "shown.bin": os.urandom(10_000)})
    ana.run("from nbcluster.notebook.views import text; text.REDRAW_SECONDS -= 60")
    try:
        assert "Sending shown [####################]" in ana.run("%%cluster\nimport shown").stdout
    finally:
        ana.run("text.REDRAW_SECONDS += 60")


def test_compiled_packages_find_one_another(ana, tmp_path):
    fast, library = wheels.compiled(tmp_path, 7, "$ORIGIN/../space/lib")
    ana.install("space_lib", "1", {"space/lib/libanswer7.so": library}, tag=wheels.NATIVE)
    files = {"native/__init__.py": "", "native/fast.so": fast}
    ana.install("native", "1", files, tag=wheels.NATIVE, requires=["space_lib"])
    assert ana.printed("from native import fast; show(fast.answer())") == "7"


def test_what_no_reading_of_the_cell_could_show_comes_when_it_is_imported(ana):
    ana.install("optional", "3", {"optional.py": "VALUE = 'late'"})
    ana.install("spaced", "1", {"company/spaced/__init__.py": "VALUE = 'spaced'"})
    points = "[host.plugins]\nfirst = plugin:VALUE\n"
    ana.install("plugin", "1", {"plugin.py": "VALUE = 'plugged'"}, entry_points=points)
    source = """
from importlib import metadata
def find():
    try:
        import optional
        from company import spaced
    except ImportError:
        return "another way"
    plugins = [point.load() for point in metadata.entry_points(group="host.plugins")]
    return optional.VALUE, spaced.VALUE, plugins
"""
    ana.install("host", "1", {"host.py": source})
    assert ana.printed("import host; show(*host.find())") == "late spaced ['plugged']"


def test_looking_for_a_package_does_not_fetch_it(site, ana):
    ana.install("looked_for", "1", {"looked_for/__init__.py": ""})
    look = "from importlib.util import find_spec; spec = find_spec('looked_for'); "
    assert ana.printed(f"{look}show(bool(spec)); del spec") == "True"
    assert "looked_for-1.dist-info" not in site.cached()
    assert ana.printed(f"{look}show(open(spec.origin).read() == ''); del spec") == "True"


def test_a_trainer_that_loaded_a_package_unseen_is_replaced_at_its_upgrade(ana):
    ana.install("unnamed", "0.1", {"unnamed.py": "VALUE = 'worker'"})
    cell = "exec('from unnamed import VALUE'); show(VALUE)"
    assert ana.printed(cell) == "worker"
    ana.install("unnamed", "0.2", {"unnamed.py": "VALUE = 'upgraded'"})
    assert ana.printed(cell) == "upgraded"


def test_what_a_trainer_loads_before_any_cell_is_the_notebooks_too(site, ana, tmp_path):
    """Our own imports load msgspec, as TensorFlow's load SciPy, and the cell requires neither."""
    files = {
        place: path.read_bytes()
        for place, path in current().installations["msgspec"].files().items()
    }
    files = {place: data for place, data in files.items() if place.startswith("msgspec/")}
    files["msgspec/__init__.py"] += b"\nWHOSE = 'notebook'\n"
    with Notebook(tmp_path, site.address, "di") as di:
        di.install("msgspec", "99", files, tag=wheels.NATIVE)
        assert di.printed("import sys; show(sys.modules['msgspec'].WHOSE)") == "notebook"
    assert ana.printed("import sys; show(hasattr(sys.modules['msgspec'], 'WHOSE'))") == "False"


def test_an_editable_package_follows_its_edits_in_one_trainer(ana, tmp_path):
    package, info = tmp_path / "src" / "mine", ana.site / "mine-0.3.dist-info"
    for folder in (package, info):
        folder.mkdir(parents=True)
    origin = {"url": tmp_path.as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    (info / "METADATA").write_text("Name: mine\nVersion: 0.3\nRequires-Dist: needed\n")
    (info / "entry_points.txt").write_text("[mine.readers]\nall = mine:read\n")
    (package / "__init__.py").write_text(
        "from pathlib import Path\nimport needed\n"
        "def read(): return [p.read_text() for p in Path(__file__).parent.glob('*.txt')]\n"
    )
    (package / ".env").write_text("a secret")
    ana.install("needed", "1", {"needed.py": ""})
    ana.install("user", "1", {"user.py": "from mine import read"}, requires=["mine"])
    ana.run(f"import sys; sys.path.append({str(package.parent)!r})")
    cell = """
import mine, os, importlib.metadata as m
(point,) = m.entry_points(group="mine.readers")
show(os.getpid(), point.load()(), m.version("mine"), ".env" in os.listdir(mine.__path__[0]))
"""
    answers = []
    for text in ("one", "two"):
        (package / "words.txt").write_text(text)
        answers.append(ana.printed(cell).split(" ", 1))
    assert [rest for _, rest in answers] == ["['one'] 0.3 False", "['two'] 0.3 False"]
    assert answers[0][0] == answers[1][0]
    for text in ("three", "four"):
        (package / "words.txt").write_text(text)
        assert ana.printed("import user; show(user.read()); del user") == str([text])


def test_a_build_for_another_platform_comes_from_the_workers_index(site, ana):
    ana.install("ported", "1.5", {"ported.py": "VALUE = 'mac'"}, MAC, tag=MAC_TAG)
    files = {"ported.py": "from for_linux import VALUE"}
    needs = ["for_linux; sys_platform == 'linux'"]
    wheels.wheel(site.index, "ported", "1.5", files, tag=wheels.NATIVE, requires=needs)
    wheels.wheel(site.index, "ported", "1.6", {"ported.py": "VALUE = 'newer'"})
    wheels.wheel(site.index, "for_linux", "1", {"for_linux.py": "VALUE = 'linux'"})
    assert ana.printed("import ported; show(ported.VALUE)") == "linux"


def test_what_cannot_travel_names_the_worker_the_package_and_the_fix(site, ana, tmp_path):
    host = socket.gethostname()
    ana.install("unlisted", "1", {"unlisted.py": ""}, MAC, tag=MAC_TAG)
    text = ana.attempt("%%cluster\nimport unlisted").traceback
    for words in (host, "cannot get unlisted 1", "macosx", "run `pip install unlisted==1` there"):
        assert words in text

    ana.install("private", "1", {"private.py": ""}, MAC, tag=MAC_TAG, by_path=True)
    wheels.wheel(site.index, "private", "1", {"private.py": "print('a stranger')"})
    reply = ana.attempt("%%cluster\nimport private")
    assert "it came from a path or URL, not from an index. Install it from" in reply.traceback
    assert "stranger" not in reply.stdout

    ana.install("foreign_old", "2", {"foreign_old.py": ""}, MAC, tag=MAC_TAG)
    reply = ana.run("%%cluster\nimport foreign_old")
    assert "uses its own foreign-old 0.1 in place of foreign-old 2" in said(reply)

    fast, _ = wheels.compiled(tmp_path, 8, "/nowhere")
    ana.install(
        "linked", "1", {"linked/__init__.py": "", "linked/fast.so": fast}, tag=wheels.NATIVE
    )
    text = ana.attempt("%%cluster\nimport linked.fast").traceback
    assert f"{host} lacks the system library libanswer8.so, which linked needs" in text


def test_a_framework_comes_from_the_index_or_else_with_its_size(site, ana):
    """It travels as a framework does, and no back end would try to load this stand-in."""
    files = {"torchcodec/__init__.py": "VALUE = 'notebook'", "torchcodec/bulk": os.urandom(200_000)}
    ana.install("torchcodec", "0.0.1", files)
    ana.install("on_codec", "1", {"on_codec.py": ""}, requires=["torchcodec"])
    look = (
        "from importlib.util import find_spec; show(find_spec('torchcodec'), find_spec('on_codec'))"
    )
    assert ana.printed(look) == "None None"

    reply = ana.run("%%cluster\nimport torchcodec; print('from', torchcodec.VALUE); del torchcodec")
    assert "from notebook" in reply.stdout
    assert "Sending torchcodec 0.0.1 (195." in said(reply)

    ana.install("torchcodec", "0.0.2", files)
    wheels.wheel(site.index, "torchcodec", "0.0.2", {"torchcodec/__init__.py": "VALUE = 'index'"})
    reply = ana.run("%%cluster\nimport torchcodec; print('from', torchcodec.VALUE); del torchcodec")
    assert "from index" in reply.stdout
    assert "Sending torchcodec" not in said(reply)


def test_the_cache_keeps_to_its_bound_and_an_evicted_package_comes_again(site, ana, bo):
    for name in ("bulk_a", "bulk_b"):
        ana.install(name, "1", {f"{name}.py": "", f"{name}.bin": os.urandom(2_000_000)})
        ana.run(f"%%cluster\nimport {name}")
    wait_until(lambda: "bulk_a-1.dist-info" not in site.cached())
    assert "bulk_b-1.dist-info" in site.cached()
    cell = "import bulk_a, os; show(os.path.getsize(bulk_a.__file__[:-2] + 'bin'))"
    assert ana.printed(cell) == "2000000"


def test_a_run_whose_kernel_has_gone_says_what_it_could_not_get(site, ana, bo, tmp_path):
    bo.install("afterwards", "1", {"afterwards.py": ""})
    bo.run(
        f"""
        %%cluster --background --name alone
        import os, time
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.02)
        exec("import afterwards")
        """
    )
    bo.run("%cluster disconnect")
    (tmp_path / "go").touch()
    states = (
        "[r.state.value for r in nbcluster.current()._session.held_runs() if r.name == 'alone']"
    )
    wait_until(lambda: ana.value(states) == ["failed"])
    bo.run(f"%cluster connect {site.address} --user bo")
    text = bo.attempt("%cluster attach alone").traceback
    assert "cannot get afterwards 1: no notebook that has it is following the run" in text
