"""`python -m nbcluster.trainer SOCKET_FD BLOB_FOLDER FRAMEWORK`, started by a worker."""

import socket
import sys
from pathlib import Path
from typing import cast

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.spec import Framework
from nbcluster.trainer.channel import Channel


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    # The slow imports come after the channel is watched, so that a lost worker still ends us.
    from nbcluster.trainer.execution import Executor

    framework = cast(Framework, sys.argv[3])
    executor = Executor(channel, BlobStore(Path(sys.argv[2])), Path.cwd(), framework)
    sys.argv[1:] = []
    while True:
        executor.execute(*channel.next_cell())


if __name__ == "__main__":
    main()
