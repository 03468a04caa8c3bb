"""`python -m nbcluster.trainer SOCKET_FD BLOB_FOLDER`, started by a worker."""

import socket
import sys
from pathlib import Path

from nbcluster.protocol.blobs import BlobStore
from nbcluster.trainer.channel import Channel


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    # The slow imports come after the channel is watched, so that a lost worker still ends us.
    from nbcluster.trainer.execution import Executor

    executor = Executor(channel, BlobStore(Path(sys.argv[2])), Path.cwd())
    sys.argv[1:] = []
    while True:
        executor.execute(*channel.next_cell())


if __name__ == "__main__":
    main()
