"""No framework is loaded unless the user's code uses it."""

import psutil

from tests.packages.conftest import Notebook
from tests.support import wait_until

LOADED = "sorted({'tensorflow', 'keras', 'torch', 'jax'} & set(sys.modules))"


def has_tensorflow(process):
    try:
        return any("libtensorflow" in part.path for part in process.memory_maps())
    except psutil.Error:
        return False


def test_a_framework_is_loaded_when_it_is_first_used_and_remote_values_stay(site, ana, tmp_path):
    with Notebook(tmp_path, site.address, "cy") as cy:
        cy.run(
            """
            %%cluster
            import os, sys
            rows, pid = (n for n in range(5)), os.getpid()
            for epoch in nbcluster.epochs(2, state=[]):
                pass
            """
        )
        assert cy.printed(f"show({LOADED})") == "[]"
        assert cy.value(LOADED) == []
        assert not any(map(has_tensorflow, [site.worker, *site.worker.children(recursive=True)]))

        cell = "import tensorflow as tf; show(int(tf.reduce_sum(list(rows))), os.getpid() == pid)"
        assert cy.printed(cell) == "10 True"
        # The import has come back to the notebook, and the workers follow it.
        wait_until(lambda: any(map(has_tensorflow, site.worker.children())))


def test_a_framework_that_nobody_has_fails_the_run_at_once(ana):
    hide = "import sys; sys.modules['torch'] = None"
    ana.run(f"client = nbcluster.current().client; client.run(exec, {hide!r})")
    ana.run("dask.config.set({'nbcluster.ship.packages': False})")
    try:
        reply = ana.attempt("%%cluster\nimport torch")
    finally:
        ana.run("dask.config.set({'nbcluster.ship.packages': True})")
        ana.run("""client.run(exec, "import sys; del sys.modules['torch']")""")
    assert "The cell needs torch, which the worker on" in reply.traceback
    assert "restart" not in reply.traceback + reply.stdout + reply.stderr
