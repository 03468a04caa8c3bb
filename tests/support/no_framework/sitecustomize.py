"""With this folder on PYTHONPATH, trainers load a back end that imports no framework.

It is for tests of clusters and runs whose cells train nothing. Its ranks never communicate.
"""

import sys

if "nbcluster.trainer" in sys.orig_argv:
    import contextlib
    import os

    import wrapt

    class Gang:
        def device_names(self):
            return ["CPU:0"]

        def broadcast(self, values):
            return values

        def last_collective(self):
            return 0, 0

        def tally(self):
            return 0

    class Backend:
        checkpoint_state = None

        def __init__(self, framework):
            from nbcluster.trainer.backend import Context

            self.context = Context()
            # What a real import might do.
            exec(os.environ.get("ON_IMPORT", ""), {})

        def join(self, order):
            return Gang()

        def scope(self, cell):
            return contextlib.nullcontext()

        def controlled_loop(self, epochs, state):
            from nbcluster.trainer.core.controls import NO_OPTIMIZER, Loop

            return Loop(epochs, lambda: None, lambda rate: None, NO_OPTIMIZER)

        def is_echo(self, error):
            return False

    @wrapt.when_imported("nbcluster.trainer.backends")
    def stand_in(backends):
        backends.load = Backend
