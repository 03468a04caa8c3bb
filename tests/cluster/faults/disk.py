"""A real file system whose power can be cut. Needs root."""

import contextlib
import fcntl
import os
import struct
import subprocess

# EXT4_IOC_SHUTDOWN, and its flag to flush neither the journal nor any data.
_SHUT_DOWN, _AT_ONCE = 0x8004587D, 2


class Disk(contextlib.AbstractContextManager):
    def __init__(self, folder, size="256M"):
        self._image, self.path = folder / "disk.img", folder / "disk"
        self.path.mkdir()
        subprocess.run(["mkfs.ext4", "-q", self._image, size], check=True, capture_output=True)
        self._mount()

    def __exit__(self, *exception):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def cut_power(self):
        """Whatever has not been synced is lost, and every later call fails."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _AT_ONCE))
        finally:
            os.close(descriptor)

    def restart(self):
        """Once nothing has a file open on it."""
        subprocess.run(["umount", self.path], check=True)
        self._mount()

    def _mount(self):
        # Without ext4's own help for programs that rename a file and forget to sync it.
        options = "loop,noauto_da_alloc,data=writeback"
        subprocess.run(["mount", "-o", options, self._image, self.path], check=True)
