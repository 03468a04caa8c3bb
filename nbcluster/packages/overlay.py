"""A folder of packages that lies over a worker's own, for one trainer or fork server."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

# So that whatever tells a library's files from the user's does so here too.
OVERLAY = "site-packages"
_BYTECODE = "__pycache__"


def link(packages: Iterable[Path], overlay: Path) -> None:
    """One tree, since compiled packages find one another by relative paths. Its files are hard
    links, which outlast the cache's. Bytecode goes back to the cache, for the next trainer."""
    overlay.mkdir(exist_ok=True)
    for package in packages:
        if not package.is_dir():
            raise FileNotFoundError(f"{package} has left the cache")
        for parent, folders, names in os.walk(package):
            folders[:] = [name for name in folders if name != _BYTECODE]
            source = Path(parent)
            (target := overlay / source.relative_to(package)).mkdir(exist_ok=True)
            for name in names:
                with contextlib.suppress(FileExistsError):
                    (target / name).hardlink_to(source / name)
            if any(name.endswith(".py") for name in names):
                (source / _BYTECODE).mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    (target / _BYTECODE).symlink_to(source / _BYTECODE)
