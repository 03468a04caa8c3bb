"""A scheduler and workers on this machine, which cannot outlive this process."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import dask.config
from dask.system import CPU_COUNT

from nbcluster import settings
from nbcluster.client.connect import gpu_memory, kernel_tpu
from nbcluster.client.connect.sidecar import Sidecar, end
from nbcluster.client.tables import counted
from nbcluster.cluster.worker.devices import tpu_hosts, visible_gpus
from nbcluster.protocol.errors import WINDOWS_ADVICE, ClusterError, ClusterWarning

DEFAULT_WORKERS = 2
MOST_WORKERS = 64
EXIT_SECONDS = 15

logger = logging.getLogger(__name__)


class LocalNodes:
    """Dask's LocalCluster would share the kernel's process group, and so its interrupts."""

    def __init__(self, workers: int | None) -> None:
        if sys.platform == "win32":
            raise ClusterError(f"Local workers cannot train on Windows. {WINDOWS_ADVICE}")
        gpus, has_tpu = visible_gpus(), tpu_hosts() is not None
        workers = _checked(workers or len(gpus) or (1 if has_tpu else DEFAULT_WORKERS))
        self._uses_tpu, self._hides_tpu = has_tpu and workers == 1, has_tpu and workers > 1
        if self._uses_tpu:
            kernel_tpu.leave_to_the_worker()
        # Every rank needs as many devices, so too few GPUs to go round means CPUs.
        self._gpus = len(gpus) if workers <= len(gpus) else 0
        self._hides_gpus = bool(gpus) and not self._gpus
        self._gpus_here = len(gpus)
        gpu_memory.warn_if_taken(gpus if self._gpus else [])
        self._folder = Path(tempfile.mkdtemp(prefix="nbcluster-", dir=settings.scratch_folder()))
        self._threads = max(1, CPU_COUNT // workers)
        self._config = dask.config.serialize(dask.config.config)
        self._scheduler: Sidecar | None = None
        self._workers: list[Sidecar] = []
        self._changing = threading.RLock()
        try:
            self._scheduler = self._spawn()
            self.address = self._scheduler.await_address("local cluster")
            logger.info("Started a local scheduler at %s, in %s", self.address, self._folder)
            self.scale(workers)
        except BaseException:
            self.close()
            raise

    @property
    def idle_gpus(self) -> str | None:
        """Why some of this machine's accelerators go unused, and the fix."""
        if self._hides_tpu:
            return (
                "Under JAX the local workers train on the CPU, since a TPU serves one process. "
                "`%cluster disconnect`, then `%cluster connect` starts one worker for it."
            )
        gpus, workers = self._gpus_here, len(self._workers)
        fix = "`%cluster disconnect`, then `%cluster connect` starts one worker for each GPU."
        if self._hides_gpus:
            return (
                f"The local workers train on the CPU, since more were started than this machine's "
                f"{counted(gpus, 'GPU')}. {fix} To choose the CPU, set CUDA_VISIBLE_DEVICES=-1."
            )
        if workers and (idle := gpus % workers):
            return (
                f"{idle} of this machine's {gpus} GPUs will stay idle, since each of the {workers} "
                f"workers must have as many. {fix}"
            )
        return None

    def scale(self, workers: int) -> None:
        if self._uses_tpu and workers > 1:
            raise ClusterError("This machine's TPU serves one process, so it has one worker.")
        if 0 < self._gpus < _checked(workers):
            raise ClusterError(f"This machine has {self._gpus} GPUs, so at most as many workers.")
        with self._changing:
            logger.info("Scaling local workers from %d to %d", len(self._workers), workers)
            surplus, self._workers = self._workers[workers:], self._workers[:workers]
            end(surplus, EXIT_SECONDS)
            missing = workers - len(self._workers)
            added = [self._spawn(self.address, str(self._threads)) for _ in range(missing)]
            self._workers += added
            for worker in added:
                worker.await_address("local cluster")
                threading.Thread(target=self._replace, args=[worker], daemon=True).start()
        if self.idle_gpus:
            warnings.warn(self.idle_gpus, ClusterWarning, stacklevel=2)

    def close(self) -> None:
        logger.info("Stopping the local cluster in %s", self._folder)
        with self._changing:
            workers, self._workers = self._workers, []
            end(workers, EXIT_SECONDS)
            end([self._scheduler], EXIT_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _replace(self, worker: Sidecar) -> None:
        """A worker that was killed comes back, as under Dask's nanny."""
        status = worker.process.wait()
        with self._changing, contextlib.suppress(ClusterError):
            if worker in self._workers:
                self._workers.remove(worker)
                end([worker])
                if status and self._scheduler and self._scheduler.process.poll() is None:
                    logger.info("Replacing %s, which ended with status %d", worker.address, status)
                    self.scale(len(self._workers) + 1)

    def _spawn(self, *arguments: str) -> Sidecar:
        environment = os.environ | {"DASK_INTERNAL_INHERIT_CONFIG": self._config}
        if self._hides_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if self._hides_tpu:
            environment["JAX_PLATFORMS"] = "cpu"
        command = ["nbcluster.launch.node.local", str(self._folder), *arguments]
        return Sidecar(command, self._folder / "nodes.log", cwd=self._folder, env=environment)


def _checked(workers: int) -> int:
    if workers > MOST_WORKERS:
        raise ClusterError(
            f"{workers} local workers is over the limit of {MOST_WORKERS}: each loads "
            f"its own TensorFlow. This machine has {CPU_COUNT} cores; try `-n {CPU_COUNT}`."
        )
    return workers
