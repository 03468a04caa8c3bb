"""GPU load, from a real worker whose NVML library is a stand-in."""

import nbcluster
from tests.support import NO_FRAMEWORK, wait_until

PYNVML = """
from types import SimpleNamespace

class NVMLError(Exception): pass
class NVMLError_NotSupported(NVMLError): pass
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_Unknown = NVMLError

def nvmlInit(): pass
def nvmlDeviceGetCount(): return 3
def nvmlDeviceGetName(handle): return "Stand-in"
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetHandleByUUID(uuid):
    if uuid == b"GPU-lost":
        raise NVMLError
    return int(uuid[-1:])
def nvmlDeviceGetMemoryInfo(handle): return SimpleNamespace(used=handle * 2**30, total=2**34)
def nvmlDeviceGetUtilizationRates(handle):
    if handle == 2:
        raise NVMLError_NotSupported
    return SimpleNamespace(gpu=90 + handle)
"""


def test_every_gpu_of_a_worker_is_measured_as_far_as_its_driver_tells(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(PYNVML)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{NO_FRAMEWORK}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1,GPU-0,GPU-2,GPU-lost")
    with nbcluster.connect(workers=1) as cluster:
        loads = wait_until(lambda: cluster._session.connection.workers()[0].gpu_loads)
    assert loads == [(91, 2**30, 2**34), (90, 0, 2**34), (None, 2**31, 2**34), (None, None, None)]
