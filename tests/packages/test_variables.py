"""The environment variables that the user sets reach the cell, and nowhere else."""

import subprocess
import sys

import pytest

SECRET = "s3cret-value"
# Every object that is left in the process, and its logs.
HOLDS_IT = f"""
def holds_it(dask_scheduler):
    import gc
    from nbcluster.protocol.variables import Variables
    gc.collect()
    held = [v.values for v in gc.get_objects() if isinstance(v, Variables)]
    records = dask_scheduler.plugins["nbcluster"]._records.values()
    return {SECRET!r} in repr([held, dask_scheduler.get_logs(), *map(vars, records)])
client = nbcluster.current().client
"""


def seen(notebook, *names):
    return notebook.printed(f"import os; show([os.environ.get(name) for name in {names}])")


def test_only_the_users_own_variables_travel(ana):
    ana.install("setter", "1", {"setter.py": "import os; os.environ['BY_LIBRARY'] = '1'"})
    ana.install("loader", "1", {"loader.py": "import os\ndef load(): os.environ['LOADED'] = '1'"})
    ana.run(
        """
        %env BY_MAGIC=é b
        import os, setter, loader
        from unittest import mock
        import threading
        (thread := threading.Thread(target=loader.load)).start()
        thread.join()
        saved = dict(os.environ)
        os.environ.clear()
        os.environ.update(saved)
        with mock.patch.dict(os.environ, PASSING="1"):
            pass
        os.environ["SENT_ON"] = os.environ["SENT_ON"]
        os.environ["PATH"] += ":/opt/mine"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        del os.environ["DELETED"]
        """
    )
    there = ("BY_MAGIC", "LOADED", "SENT_ON", "WORKERS_OWN")
    assert seen(ana, *there) == str(["é b", "1", "on purpose", "kept"])
    absent = ("INHERITED", "BY_LIBRARY", "PASSING", "DELETED", "CUDA_VISIBLE_DEVICES")
    assert seen(ana, *absent) == str([None] * 5)
    assert seen(ana, "PATH").startswith("['/opt/mine:")

    ana.run("%%cluster\nimport os; os.environ['IN_A_CELL'] = '1'")
    ana.run("del os.environ['LOADED']; os.environ['BY_MAGIC'] = 'changed'")
    assert seen(ana, "LOADED", "BY_MAGIC", "IN_A_CELL") == str([None, "changed", "1"])


def test_one_that_is_read_at_import_is_set_before_it(ana, bo):
    at_start = "import psutil; show(psutil.Process().environ().get('OPENBLAS_NUM_THREADS'))"
    ana.run("%env OPENBLAS_NUM_THREADS=3")
    assert (ana.printed(at_start), bo.printed(at_start)) == ("3", "None")
    ana.run("import os; del os.environ['OPENBLAS_NUM_THREADS']")
    assert ana.printed(at_start) == "None"


def test_no_value_is_stored_logged_or_shown_to_another_user(site, ana, bo):
    ana.run(f"import os; os.environ['TOKEN'] = {SECRET!r}")
    assert ana.printed("import os; show(len(os.environ['TOKEN']))") == str(len(SECRET))
    assert ana.attempt("%%cluster\n1 / 0").error_name == "RemoteError"
    assert seen(bo, "TOKEN") == "[None]"
    bo.run(HOLDS_IT)
    assert bo.value("client.run_on_scheduler(holds_it)") is False
    assert SECRET not in bo.value("str(client.get_worker_logs())")
    files = (path for folder in (site.scratch, ana.folder) for path in folder.rglob("*"))
    assert not [path for path in files if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("library", ["sklearn", pytest.param("keras", marks=pytest.mark.wide)])
def test_what_was_set_before_nbcluster_was_loaded(library):
    script = f"""
import os
os.environ["EARLY"] = "1"
import {library}
from nbcluster.client.submit import variables
print(variables.of_the_user().values)
"""
    done = subprocess.run([sys.executable, "-c", script], env={"PATH": ""}, capture_output=True)
    assert done.stdout.decode().strip() == "{'EARLY': '1'}", done.stderr
