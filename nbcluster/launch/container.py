"""A cloud container's first process: `python -m nbcluster.launch.container ROLE ...`."""

import os
import signal
import sys

# Not 0, which would tell the service that the work is done and needs no restart.
TOLD_TO_STOP = 128 + signal.SIGTERM

if __name__ == "__main__":
    # A first process ignores any signal that it has no handler for, and Dask takes seconds to load.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(TOLD_TO_STOP))
    from nbcluster.launch.node.container import serve

    sys.exit(TOLD_TO_STOP if serve(*sys.argv[1:]) else 0)
