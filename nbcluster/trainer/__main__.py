"""`python -m nbcluster.trainer SOCKET_FD BLOB_FOLDER FRAMEWORK`: a worker's fork server."""

import gc
import importlib
import resource
import socket
import sys
from pathlib import Path
from typing import cast

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.spec import Framework
from nbcluster.trainer.core.capture import CapturedStream
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.fork_server import ForkServer

# The most that macOS allows.
_DESCRIPTORS = 10240


def main() -> None:
    # A .pth file may have fixed a namespace package, such as `google`, to the worker's own folder.
    importlib.invalidate_caches()
    # Each mapped blob holds a descriptor, and a large model has over a thousand.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    server = ForkServer(socket.socket(fileno=int(sys.argv[1])))
    blobs, framework = BlobStore(Path(sys.argv[2])), cast(Framework, sys.argv[3])
    sys.argv[1:] = []
    # Before the imports, since loggers hold on to them.
    sys.stdout, sys.stderr = streams = CapturedStream("stdout", 1), CapturedStream("stderr", 2)
    # Collecting takes a tenth of the imports' time, and finds next to nothing.
    gc.disable()
    with server.importing():
        from nbcluster.trainer import backends
        from nbcluster.trainer.core.packages import enter_overlay
        from nbcluster.trainer.core.shell import Shell
        from nbcluster.trainer.execution import Executor

        shell = Shell()
        # Loading TensorFlow may claim a TPU, which serves one process.
        backend = None if framework == "tpu" else backends.load(framework)
    # A collection would write to these objects, and so copy the pages that trainers share.
    gc.freeze()
    gc.enable()

    channel = Channel(server.serve())
    enter_overlay(Path.cwd())
    backend = backend or backends.load(framework)
    executor = Executor(channel, blobs, shell, streams, backend, framework)
    while True:
        executor.execute(*channel.next_cell())


if __name__ == "__main__":
    main()
