"""A scheduler and workers on this machine, which cannot outlive this process."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import dask.config
from dask.system import CPU_COUNT

from nbcluster import settings
from nbcluster.cluster.worker.devices import visible_gpus
from nbcluster.protocol.errors import ClusterError

DEFAULT_WORKERS = 2
MOST_WORKERS = 64
EXIT_SECONDS = 15
_Process = subprocess.Popen[str]


class LocalNodes:
    """Dask's LocalCluster would share the kernel's process group, and so its interrupts."""

    def __init__(self, workers: int | None) -> None:
        gpus = visible_gpus()
        self.workers = _checked(workers or len(gpus) or DEFAULT_WORKERS)
        # Every rank needs as many devices, so too few GPUs to go round means CPUs.
        self._gpus = len(gpus) if self.workers <= len(gpus) else 0
        self._hides_gpus = bool(gpus) and not self._gpus
        if gpus:
            # Otherwise a model that comes back to the notebook takes all of the trainers' memory.
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        self._folder = Path(tempfile.mkdtemp(prefix="nbcluster-", dir=settings.scratch_folder()))
        self._threads = max(1, CPU_COUNT // self.workers)
        self._config = dask.config.serialize(dask.config.config)
        self._scheduler: list[_Process] = []
        self._workers: list[_Process] = []
        self._changing = threading.RLock()
        try:
            self._scheduler.append(self._spawn([]))
            self.address = self._await_address(self._scheduler[0])
            self.scale(self.workers)
        except BaseException:
            self.close()
            raise

    def scale(self, workers: int) -> None:
        if 0 < self._gpus < _checked(workers):
            raise ClusterError(f"This machine has {self._gpus} GPUs, so at most as many workers.")
        with self._changing:
            self.workers = workers
            surplus, self._workers = self._workers[workers:], self._workers[:workers]
            _end(surplus)
            arguments = [self.address, str(self._threads)]
            added = [self._spawn(arguments) for _ in range(workers - len(self._workers))]
            self._workers += added
            for process in added:
                self._await_address(process)
                threading.Thread(target=self._replace, args=[process], daemon=True).start()

    def close(self) -> None:
        with self._changing:
            groups, self._workers, self._scheduler = (self._workers, self._scheduler), [], []
            for group in groups:
                _end(group)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _replace(self, process: _Process) -> None:
        """A worker that was killed comes back, as under Dask's nanny."""
        was_killed = process.wait() != 0
        with self._changing, contextlib.suppress(ClusterError):
            if process in self._workers:
                self._workers.remove(process)
                _end([process])
                if was_killed and self._scheduler[0].poll() is None:
                    self.scale(len(self._workers) + 1)

    def _spawn(self, arguments: list[str]) -> _Process:
        environment = os.environ | {"DASK_INTERNAL_INHERIT_CONFIG": self._config}
        if self._hides_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with (self._folder / "nodes.log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "nbcluster.cluster.node", self._folder, *arguments],
                cwd=self._folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def _await_address(self, process: _Process) -> str:
        assert process.stdout
        if address := process.stdout.readline().strip():
            return str(address)
        log = (self._folder / "nodes.log").read_text(errors="replace")
        raise ClusterError(f"The local cluster did not start. Its log ends:\n{log[-2000:]}")


def _checked(workers: int) -> int:
    if workers > MOST_WORKERS:
        raise ClusterError(
            f"{workers} local workers is over the limit of {MOST_WORKERS}: each loads "
            f"its own TensorFlow. This machine has {CPU_COUNT} cores; try `-n {CPU_COUNT}`."
        )
    return workers


def _end(processes: list[_Process]) -> None:
    for process in processes:
        assert process.stdin
        assert process.stdout
        process.stdout.close()
        # Closing alone is not seen while a forked child of the kernel holds the pipe.
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write("\n")
    for process in processes:
        try:
            process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
