"""A scheduler and workers on this machine, which cannot outlive this process."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dask.config
from dask.system import CPU_COUNT

from nbcluster import settings
from nbcluster.cluster.devices import visible_gpus
from nbcluster.protocol.errors import ClusterError

DEFAULT_WORKERS = 2
MOST_WORKERS = 64
EXIT_SECONDS = 10


class LocalNodes:
    """Dask's LocalCluster would share the kernel's process group, and so its interrupts."""

    def __init__(self, workers: int | None) -> None:
        gpus = visible_gpus()
        self.workers = workers or len(gpus) or DEFAULT_WORKERS
        if self.workers > MOST_WORKERS:
            raise ClusterError(
                f"{self.workers} local workers is over the limit of {MOST_WORKERS}: each loads "
                f"its own TensorFlow. This machine has {CPU_COUNT} cores; try `-n {CPU_COUNT}`."
            )
        if gpus:
            # Otherwise a model that comes back to the notebook takes all of the trainers' memory.
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        self._folder = Path(tempfile.mkdtemp(prefix="nbcluster-", dir=settings.scratch_folder()))
        self._processes: list[subprocess.Popen[str]] = []
        try:
            self.address = self._await_address(self._spawn([], {}))
            threads = str(max(1, CPU_COUNT // self.workers))
            started = [
                self._spawn([self.address, threads], _gpu_share(gpus, index, self.workers))
                for index in range(self.workers)
            ]
            for process in started:
                self._await_address(process)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        scheduler, workers = self._processes[:1], self._processes[1:]
        for group in (workers, scheduler):
            for process in group:
                assert process.stdin
                assert process.stdout
                process.stdout.close()
                # Closing alone is not seen while a forked child of the kernel holds the pipe.
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write("\n")
            for process in group:
                try:
                    process.wait(EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
        self._processes.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, arguments: list[str], environment: dict[str, str]) -> "subprocess.Popen[str]":
        inherited = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config)}
        with (self._folder / "nodes.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nbcluster.cluster.node", self._folder, *arguments],
                cwd=self._folder,
                env=os.environ | inherited | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def _await_address(self, process: "subprocess.Popen[str]") -> str:
        assert process.stdout
        if address := process.stdout.readline().strip():
            return str(address)
        log = (self._folder / "nodes.log").read_text(errors="replace")
        raise ClusterError(f"The local cluster did not start. Its log ends:\n{log[-2000:]}")


def _gpu_share(gpus: list[str], index: int, workers: int) -> dict[str, str]:
    """Equal shares, since every rank needs as many devices. Too few to go round means CPUs."""
    each = len(gpus) // workers
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
