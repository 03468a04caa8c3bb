"""`python -m nbcluster.trainer SOCKET_FD BLOB_FOLDER FRAMEWORK`, started by a worker."""

import gc
import resource
import socket
import sys
from pathlib import Path
from typing import cast

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.spec import Framework
from nbcluster.trainer.core.channel import Channel

# The most that macOS allows.
_DESCRIPTORS = 10240


def main() -> None:
    # Each mapped blob holds a descriptor, and a large model has over a thousand.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    # Collecting takes a tenth of the imports' time, and finds next to nothing.
    gc.disable()
    # The slow imports come after the channel is watched, so that a lost worker still ends us.
    from nbcluster.trainer.execution import Executor

    framework = cast(Framework, sys.argv[3])
    executor = Executor(channel, BlobStore(Path(sys.argv[2])), Path.cwd(), framework)
    # TensorFlow's own objects need not be looked at again by every collection.
    gc.freeze()
    gc.enable()
    sys.argv[1:] = []
    while True:
        executor.execute(*channel.next_cell())


if __name__ == "__main__":
    main()
