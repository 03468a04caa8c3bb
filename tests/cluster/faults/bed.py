"""Stock Dask processes, each on a host of its own that a test can kill, freeze or cut off.

A host is a network namespace on a bridge in one more. Needs root.
"""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

import nbcluster
from tests.support import is_gone, wait_until

_CLONE_NEWNET = 0x40000000
_numbers = itertools.count()


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Network(contextlib.ExitStack):
    """Host 1 holds the bridge."""

    def __init__(self):
        super().__init__()
        self._prefix = f"nbcluster-{os.getpid()}-{next(_numbers)}"
        self._hosts = itertools.count(2)
        hub = self._namespace(1)
        ip(f"-n {hub} link add bridge type bridge")
        ip(f"-n {hub} address add {self.address(1)}/24 dev bridge")
        ip(f"-n {hub} link set dev bridge up")

    @staticmethod
    def address(host):
        return f"10.78.0.{host}"

    def name(self, host):
        return f"{self._prefix}-{host}"

    def add_host(self):
        host = next(self._hosts)
        hub, space = self.name(1), self._namespace(host)
        ip(f"link add wire netns {space} type veth peer name port{host} netns {hub}")
        ip(f"-n {hub} link set port{host} master bridge up")
        ip(f"-n {space} address add {self.address(host)}/24 dev wire")
        ip(f"-n {space} link set wire up")
        return host

    def plug(self, host, state):
        """Off the bridge, its packets vanish and no connection is reset."""
        ip(f"-n {self.name(1)} link set port{host} {'master bridge' if state else 'nomaster'}")

    @contextlib.contextmanager
    def cut(self, first, second):
        """Only between these two."""
        pairs = [(first, second), (second, first)]
        for host, other in pairs:
            ip(f"-n {self.name(host)} route add blackhole {self.address(other)}/32")
        try:
            yield
        finally:
            for host, other in pairs:
                ip(f"-n {self.name(host)} route del blackhole {self.address(other)}/32")

    @contextlib.contextmanager
    def on(self, host):
        """This thread, and the threads and processes that it starts meanwhile, are on the host."""
        setns = ctypes.CDLL(None, use_errno=True).setns
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self.name(host)).open() as there,
        ):
            assert setns(there.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0

    def _namespace(self, host):
        ip(f"netns add {(name := self.name(host))}")
        self.callback(ip, f"netns delete {name}")
        ip(f"-n {name} link set lo up")
        return name


class Bed(contextlib.ExitStack):
    def __init__(self, folder, workers, **environment):
        super().__init__()
        self.folder = folder
        self._environment = {"DASK_TEMPORARY_DIRECTORY": str(folder)} | environment
        self.network = self.enter_context(Network())
        # `connect` knows a cluster by its address, whichever network that is on.
        port = 9000 + next(_numbers)
        self.address = f"tcp://{self.network.address(1)}:{port}"
        self.workers = {}
        try:
            self.scheduler = self._spawn(1, "scheduler", "--no-dashboard", f"--port={port}")
            for _ in range(workers):
                self.add_worker()
            wait_until(lambda: "Scheduler at" in (folder / "host-1.log").read_text())
            self.cluster = self.connect()
            self.await_workers(workers)
        except BaseException:
            self.close()
            raise

    def connect(self, user=None):
        with self.network.on(1):
            return self.enter_context(nbcluster.connect(self.address, user=user))

    def add_worker(self, host=None, *, nanny=False, disk=None):
        """`disk` is the size of a private one."""
        host = host or self.network.add_host()
        (folder := self.folder / f"disk-{host}").mkdir(exist_ok=True)
        flags = [
            "--no-dashboard",
            "--local-directory",
            folder,
            "--nanny" if nanny else "--no-nanny",
        ]
        mount = f'mount -t tmpfs -o size={disk} disk "$0" && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", mount, folder] if disk else []
        self.workers[host] = self._spawn(host, "worker", self.address, *flags, prefix=prefix)
        return host

    def keep(self, count):
        """After a test: just that many workers again."""
        for host in [host for host, worker in self.workers.items() if worker.poll() is not None]:
            del self.workers[host]
        for host in list(self.workers)[count:]:
            self.kill(host)
        while len(self.workers) < count:
            self.add_worker()
        self.await_workers(count)

    def await_workers(self, count):
        wait_until(lambda: len(self.cluster._session.connection.workers()) == count)

    def trainer_of(self, run, rank):
        """Its host and its process. The cell begins by printing the process's id."""
        pid = int(re.findall(r"^trainer (\d+)", run.logs(rank), re.MULTILINE)[-1])
        (host,) = (h for h in self.workers if pid in [p.pid for p in self.processes_on(h)])
        return host, psutil.Process(pid)

    def processes_on(self, host):
        worker = psutil.Process(self.workers[host].pid)
        return [worker, *worker.children(recursive=True)]

    def signal(self, host, number):
        """To everything on the host at once."""
        processes = self.processes_on(host)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def kill(self, host):
        processes = self.signal(host, signal.SIGKILL)
        self.workers.pop(host).wait()
        wait_until(lambda: all(map(is_gone, processes)))

    def _spawn(self, host, *arguments, prefix=()):
        dask = [sys.executable, "-m", "dask"]
        command = [*prefix, *dask, *arguments, "--host", self.network.address(host)]
        with self.network.on(host), (self.folder / f"host-{host}.log").open("a") as log:
            environment = os.environ | self._environment
            process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self.callback(_end, process)
        return process


def _end(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
    process.wait()
