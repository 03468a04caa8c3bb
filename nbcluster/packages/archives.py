"""A package's files as one archive, named by their contents."""

import shlex
import stat
import sys
import zipfile
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

from nbcluster.protocol.blobs import blob_of, cached_blob_of_file

SCRIPTS = "bin"
_CHUNK_BYTES = 2**22
# Called with each number of bytes that it has dealt with.
OnBytes = Callable[[int], object]


def size_of(files: Mapping[str, Path]) -> int:
    return sum(path.stat().st_size for path in files.values())


def content_hash(files: Mapping[str, Path], on_bytes: OnBytes = int) -> str:
    """Equal for equal installations on any two machines, and far quicker than packing."""
    listing = []
    for place, path in sorted(files.items()):
        status = path.stat()
        listing.append((place, cached_blob_of_file(path, status).digest))
        on_bytes(status.st_size)
    return blob_of(repr(listing).encode()).digest


def pack(files: Mapping[str, Path], target: Path, on_bytes: OnBytes = int) -> None:
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for place, path in sorted(files.items()):
            with path.open("rb") as source, archive.open(place, "w", force_zip64=True) as member:
                while chunk := source.read(_CHUNK_BYTES):
                    on_bytes(member.write(chunk))
            archive.getinfo(place).external_attr = (path.stat().st_mode & 0o777) << 16


def unpacked_size(source: Path) -> int:
    with zipfile.ZipFile(source) as archive:
        return sum(member.file_size for member in archive.infolist())


def unpack(source: Path, folder: Path) -> None:
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            is_program = member.external_attr >> 16 & stat.S_IXUSR
            Path(archive.extract(member, folder)).chmod(0o555 if is_program else 0o444)
    write_scripts(folder, folder / SCRIPTS)


def write_scripts(folder: Path, target: Path) -> None:
    """For the packages in `folder`. The notebook's own scripts name its Python."""
    for distribution in metadata.distributions(path=[str(folder)]):
        for script in distribution.entry_points.select(group="console_scripts"):
            code = (
                f"import sys; from importlib.metadata import EntryPoint; sys.argv[0] = "
                f"{script.name!r}; sys.exit(EntryPoint('', {script.value!r}, '').load()())"
            )
            command = shlex.join([sys.executable, "-P", "-c", code])
            target.mkdir(exist_ok=True)
            (path := target / Path(script.name).name).write_text(
                f'#!/bin/sh\nexec {command} "$@"\n'
            )
            path.chmod(0o755)
