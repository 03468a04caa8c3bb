"""How busy a worker's machine and GPUs are. The figures ride on Dask's heartbeat."""

import asyncio
import contextlib
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import psutil
from distributed.diagnostics import nvml

# Percent busy, bytes used and bytes in all. None is what the driver does not tell.
GpuLoad = tuple[float | None, int | None, int | None]


class LoadMeter:
    """Dask's own figures leave out the trainer, and every GPU but the first."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = gpus
        self._latest: list[GpuLoad] = []
        self._reading: asyncio.Future[list[GpuLoad]] | None = None

    def __call__(self, worker: object) -> tuple[float, int, list[GpuLoad]]:
        memory = psutil.virtual_memory()
        return psutil.cpu_percent(), memory.total - memory.available, self._gpu_loads()

    def _gpu_loads(self) -> list[GpuLoad]:
        """As read since the last heartbeat, which a slow driver must not hold up."""
        if self._gpus and (self._reading is None or self._reading.done()):
            if self._reading:
                self._latest = [] if self._reading.exception() else self._reading.result()
            self._reading = asyncio.ensure_future(asyncio.to_thread(read_gpus, self._gpus))
        return self._latest


def read_gpus(gpus: Sequence[str]) -> list[GpuLoad]:
    """Empty without nvidia-ml-py, or with Dask's setting distributed.diagnostics.nvml off."""
    if not nvml.device_get_count():
        return []
    return [_read_gpu(import_module("pynvml"), gpu) for gpu in gpus]


def _read_gpu(pynvml: Any, gpu: str) -> GpuLoad:
    percent = used = total = None
    try:
        if gpu.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.encode())
    except pynvml.NVMLError:
        return None, None, None
    # A MIG instance tells only its memory, and a GPU with unified memory only its use.
    with contextlib.suppress(pynvml.NVMLError):
        percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        used, total = memory.used, memory.total
    return percent, used, total
