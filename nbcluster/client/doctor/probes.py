"""What a node finds out about itself. This file travels as source: it may import only what Dask
needs anyway, and must suit every Python that Dask runs on.
"""

import contextlib
import ctypes
import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import dask.config
import psutil

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "no_proxy")
_PROXY = re.compile(
    r"(?P<scheme>\w+://)?(?P<login>.*@)?(?P<host>([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?)/?", re.DOTALL
)
# A driver that nothing is using holds a few MiB of a GPU; any process holds hundreds.
_IDLE_MIB = 64

_TRIALS = {
    "tensorflow": """
import keras, tensorflow as tf
found = len(tf.config.list_physical_devices("GPU"))
for index in range(found if compute else 0):
    with tf.device(f"GPU:{index}"):
        tf.nn.conv2d(tf.ones([1, 4, 4, 1]), tf.ones([2, 2, 1, 1]), 1, "SAME").numpy()
""",
    "jax": """
import jax, keras
gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
found = len(gpus)
for device in gpus if compute else ():
    jax.numpy.ones(4, device=device).sum().item()
""",
    "torch": """
import torch
found = torch.cuda.device_count() if torch.cuda.is_available() else 0
for index in range(found if compute else 0):
    torch.ones(4, device=f"cuda:{index}").sum().item()
""",
}


def facts(worker: Any = None) -> dict[str, Any]:
    """Those that take no time to find."""
    scratch = dask.config.get("temporary-directory", None)
    folder = str(worker.local_directory if worker else scratch or tempfile.gettempdir())
    return {
        "host": socket.gethostname(),
        "ip": worker.ip if worker else "",
        # Nodes of one host that agree on this would load the same libraries.
        "environment": [sys.executable, os.getenv("PYTHONPATH"), os.getenv("LD_LIBRARY_PATH")],
        "folder": folder,
        "cache": dask.config.get("nbcluster.cache", None),
        **_disk(folder),
        "proxies": {
            name: hide_login(name, value)
            for name, value in sorted(os.environ.items())
            if name.lower() in _PROXY_VARIABLES and value.strip()
        },
        "unfiltered": why_unfiltered(),
        "cuda_variable": os.getenv("CUDA_VISIBLE_DEVICES"),
    }


def _disk(folder: str) -> dict[str, Any]:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"trial")
        return {"free": shutil.disk_usage(folder).free, "unwritable": ""}
    except OSError as error:
        return {"free": 0, "unwritable": error.strerror}


def hide_login(name: str, value: str) -> str:
    """Shows only what is known to be harmless: a user name may be a token."""
    if name.lower() == "no_proxy" and "@" not in value:
        return value
    if proxy := _PROXY.fullmatch(value.strip()):
        return f"{proxy['scheme'] or ''}{'***@' if proxy['login'] else ''}{proxy['host']}"
    return "(not shown: it is not a plain URL)"


def why_unfiltered() -> str:
    """Empty if a socket filter like the trainer's lets a peer in and keeps a stranger out.

    Some sandboxes accept a filter and then ignore it, so only a trial can tell.
    """
    if sys.platform != "linux":
        return "only Linux has socket filters"
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.socket() as stranger,
            socket.socket() as peer,
        ):
            address = listener.getsockname()
            process: Any = psutil.Process()
            # Its name before psutil 6.
            sockets = (getattr(process, "net_connections", None) or process.connections)("tcp")
            if listener.fileno() not in [found.fd for found in sockets]:
                return "a process cannot list its own sockets there"
            _admit_only_127_0_0_1(listener)
            stranger.bind(("127.0.0.2", 0))
            stranger.setblocking(False)
            stranger.connect_ex(address)
            peer.settimeout(1)
            peer.connect(address)
            # The stranger called first, so it would be in by now.
            poll = select.poll()
            poll.register(stranger, select.POLLOUT)
            return "its system ignores socket filters" if poll.poll(20) else ""
    except (OSError, psutil.Error) as error:
        return f"a trial of a socket filter failed: {error}"


def _admit_only_127_0_0_1(listener: socket.socket) -> None:
    load_word, jump_if_equal, give_back, attach_filter = 0x20, 0x15, 0x06, 26
    source_address = 2**32 - 0x100000 + 12
    instructions = [
        (load_word, 0, 0, source_address),
        (jump_if_equal, 0, 1, 0x7F000001),
        (give_back, 0, 0, 2**32 - 1),
        (give_back, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def nvidia_cards(bus: str) -> int:
    """How many are plugged in, whether or not they have a driver."""
    count = 0
    for device in Path(bus).glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            count += vendor == "0x10de" and kind.startswith("0x03")
    return count


def mixed_cuda() -> list[str]:
    """A library that is installed for two versions of CUDA at once."""
    for library in ("cudnn", "nccl"):
        names = (f"nvidia-{library}-cu{major}" for major in (11, 12, 13))
        if len(found := [n for n in names if any(metadata.distributions(name=n))]) > 1:
            return found
    return []


def try_framework(name: str, gpus: list[str], seconds: float) -> dict[str, Any]:
    """Load it in a child process, and count the GPUs that it finds.

    Counting takes no GPU memory. Computing does, so that is tried only on idle GPUs.
    """
    compute = bool(gpus) and _are_idle(gpus)
    script = (
        # This ends it even if this node is gone by then.
        f"import faulthandler; faulthandler.dump_traceback_later({seconds + 5}, exit=True)\n"
        f"compute = {compute}\n"
        f"{_TRIALS[name]}\nprint('\\nfound', found)"
    )
    environment = {key: value for key, value in os.environ.items() if key != "TF_CONFIG"} | {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "KERAS_BACKEND": name,
        "PYTHONSAFEPATH": "1",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    code, output, log = _run([sys.executable, "-c", script], seconds, environment)
    if code == 0 and (found := re.search(r"^found (\d+)$", output, re.MULTILINE)):
        return {"found": int(found[1]), "computed": compute}
    if code is None:
        return {"error": f"it was still loading after {seconds:g} s"}
    if code < 0:
        return {"error": f"it was ended by {signal.Signals(-code).name}"}
    last_line = (log.strip().splitlines() or [f"it exited with code {code}"])[-1]
    return {"error": re.sub(r"\S+@", "***@", last_line)[:300]}


def _are_idle(gpus: list[str]) -> bool:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    used = dict(re.findall(r"^(\S+), (\d+)$", _run(query, 10)[1], re.MULTILINE))
    return all(gpu in used and int(used[gpu]) < _IDLE_MIB for gpu in gpus)


def _run(
    command: list[str], seconds: float, environment: dict[str, str] | None = None
) -> tuple[int | None, str, str]:
    """The exit code, or None if it ran out of time, and what it wrote to each stream."""
    try:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return 1, "", str(error)
    try:
        output, log = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        # One that is stuck inside a driver outlives the signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
        return None, "", ""
    return child.returncode, output, log
