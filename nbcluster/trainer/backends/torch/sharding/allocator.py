"""Having glibc give back the memory of a layer that has been gathered and freed.

It keeps freed blocks of up to 32 MiB in its heap, where the next layer's do not fit into the holes.
On CPUs, a rank of a sharded model would then grow as large as one that holds all of it.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# The second is where glibc's own adjustment ends. Once set, it no longer adjusts.
_LOW, _USUAL = 2**20, 2**25
_OWN_SETTINGS = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"}


class Allocator:
    def __init__(self) -> None:
        self._is_ours = platform.libc_ver()[0] == "glibc" and not _OWN_SETTINGS & os.environ.keys()
        self._is_thrifty = False

    def set(self, *, is_thrifty: bool) -> None:
        if self._is_ours and is_thrifty != self._is_thrifty:
            self._is_thrifty, threshold = is_thrifty, _LOW if is_thrifty else _USUAL
            libc = ctypes.CDLL(None)
            libc.mallopt(_MMAP_THRESHOLD, threshold)
            libc.mallopt(_TRIM_THRESHOLD, 2 * threshold)
