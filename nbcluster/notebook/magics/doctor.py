"""`%cluster doctor`."""

from argparse import Namespace
from contextlib import ExitStack

from distributed import Client
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster import settings
from nbcluster.client import connecting
from nbcluster.client.connect.dialing import dial
from nbcluster.client.doctor import examine
from nbcluster.notebook.magics.arguments import Parser


def parsers() -> dict[str, Parser]:
    parser = Parser("%cluster doctor", "Check versions, devices, disks and the network.")
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="as for connect; default: the connected cluster, else this machine alone",
    )
    parser.set_defaults(handler=_doctor)
    return {"doctor": parser}


def _doctor(shell: InteractiveShell, given: Namespace) -> None:
    target: object
    if given.target is None and (cluster := connecting.current()):
        target = cluster.client
    else:
        target = connecting.resolve(shell.user_ns.get(given.target, given.target))
    with ExitStack() as opened:
        if target is None or isinstance(target, Client):
            client = target
        else:
            client = dial(target)
            opened.callback(client.close, timeout=settings.seconds("connect-timeout"))
        if client is None:
            print("Not connected. `%cluster doctor TARGET` examines a cluster.")
        print("Examining. Loading TensorFlow on each machine takes a while.", flush=True)
        display(examine(client, here="this machine" if client is None else "notebook"))
