"""A worker's side of the NCCL trial. Like `probes`, this file travels as source.

It calls the library itself. A framework would open a port of its own for the ranks to meet.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

_INTERFACE = "NCCL_SOCKET_IFNAME"
# Each rank puts in its number, from 1. With NCCL_COMM_ID set, all ranks make the same id.
_RANK = """
import ctypes as c, faulthandler, sys
library, (device, rank, ranks, seconds) = sys.argv[1], map(int, sys.argv[2:])
faulthandler.dump_traceback_later(seconds, exit=True)
cuda, nccl = c.CDLL("libcuda.so.1"), c.CDLL(library)

def call(library, name, *arguments):
    if code := getattr(library, name)(*arguments):
        sys.exit(f"{name} failed with code {code}")

class Id(c.Structure):
    _fields_ = [("internal", c.c_char * 128)]

gpu, context, memory, group = c.c_int(), c.c_void_p(), c.c_uint64(), c.c_void_p()
value, size, name = c.c_float(rank + 1), c.c_size_t(4), Id()
FLOAT32, SUM = 7, 0
call(cuda, "cuInit", 0)
call(cuda, "cuDeviceGet", c.byref(gpu), device)
call(cuda, "cuDevicePrimaryCtxRetain", c.byref(context), gpu)
call(cuda, "cuCtxSetCurrent", context)
call(cuda, "cuMemAlloc_v2", c.byref(memory), size)
call(cuda, "cuMemcpyHtoD_v2", memory, c.byref(value), size)
call(nccl, "ncclGetUniqueId", c.byref(name))
call(nccl, "ncclCommInitRank", c.byref(group), ranks, name, rank)
call(nccl, "ncclAllReduce", memory, memory, c.c_size_t(1), FLOAT32, SUM, group, None)
call(cuda, "cuCtxSynchronize")
call(cuda, "cuMemcpyDtoH_v2", c.byref(value), memory, size)
call(nccl, "ncclCommDestroy", group)
if value.value != ranks * (ranks + 1) / 2:
    sys.exit(f"the sum came out as {value.value}")
"""


def meeting_point(worker: Any) -> str:
    family = socket.AF_INET6 if ":" in worker.ip else socket.AF_INET
    with socket.create_server((worker.ip, 0), family=family) as listener:
        host = f"[{worker.ip}]" if ":" in worker.ip else worker.ip
        return f"{host}:{listener.getsockname()[1]}"


def all_reduce(
    root: str, gpus: list[str], first: int, ranks: int, seconds: int, worker: Any
) -> str | None:
    """With a process for each GPU, ranked from `first`. Empty if it worked, None if it hung."""
    environment = {
        **_interface(worker.ip),
        **os.environ,
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "NCCL_COMM_ID": root,
        "NCCL_DEBUG": "WARN",
    }
    wheels = (Path(folder, "nvidia", "nccl", "lib", "libnccl.so.2") for folder in sys.path)
    library = next((str(path) for path in wheels if path.is_file()), "libnccl.so.2")
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
        children = []
        for device in range(len(gpus)):
            # Its own limit ends it even if this worker is gone by then.
            numbers = map(str, (device, first + device, ranks, seconds + 5))
            command = [sys.executable, "-c", _RANK, library, *numbers]
            children.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(children[-1].kill)
        deadline = time.monotonic() + seconds
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)
        log.seek(0)
        return _reason(log.read()) if any(codes) else ""


def _reason(log: str) -> str:
    warning = re.search(r"NCCL WARN (.+)", log)
    last_line = (log.strip().splitlines() or ["it crashed"])[-1]
    return (f"{last_line}: {warning[1]}" if warning else last_line)[:300]


def _interface(ip: str) -> dict[str, str]:
    """As a trainer chooses it: that of the worker's address, unless NCCL's own files name one."""
    for file in (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError, RuntimeError):
            if f"\n{_INTERFACE}=" in f"\n{Path(file).expanduser().read_text(errors='replace')}":
                return {}
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == ip for entry in addresses):
            return {_INTERFACE: f"={name.partition(':')[0]}"}
    return {}
