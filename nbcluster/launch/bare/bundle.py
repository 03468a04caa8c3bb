"""What the notebook sends to a bare machine: a program, a list of packages, and nbcluster."""

import io
import json
import re
import sys
import tarfile
import zipfile
from functools import cached_property
from importlib import metadata
from pathlib import Path

from nbcluster.client.in_use import modules_in_use
from nbcluster.cluster.worker import devices
from nbcluster.launch.bare import build
from nbcluster.packages import archives, environment
from nbcluster.packages.requirements import closure, is_framework, name_of, release, required_by
from nbcluster.protocol.blobs import blob_of

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_HERE = Path(__file__).parent
_OURS = _HERE.parents[1]
# No node imports these. A cell that does brings them along.
_NOT_FOR_NODES = re.compile(
    "jupyterlab.*|notebook|anywidget|ipywidgets|ipykernel|comm|tensorflow|keras|tensorboard|pillow"
)


class Bundle:
    def __init__(self) -> None:
        self._installed = environment.current().installations
        packages = {name: each.package for name, each in self._installed.items()}
        required = required_by(packages["nbcluster"])
        roots = [each for each in required if not _NOT_FOR_NODES.fullmatch(name_of(each.name))]
        used = modules_in_use()
        used = [*used, *["jaxlib"] * ("jax" in used), *{"torch"} & sys.modules.keys() - {*used}]
        frameworks = [name for name in used if name in packages]
        named = closure([*(name_of(each.name) for each in roots), *frameworks], packages)
        pins = {
            name: f"{name}=={release(packages[name].version)}"
            for name in sorted(named)
            if packages[name].is_public and (name in frameworks or not is_framework(name))
        }
        self._blueprint = {
            "python": PYTHON,
            "release": packages["nbcluster"].version,
            # Dask's own protocol changes from one release to the next.
            "packages": [*map(str, roots), *filter(None, map(pins.get, ("dask", "distributed")))],
            "frameworks": [pins[name] for name in frameworks if name in pins],
            "pins": list(pins.values()),
            "tpus": [[devices.GOOGLE, chip] for chip in sorted(devices.TPU_CHIPS)],
        }

    @cached_property
    def key(self) -> str:
        """Equal for notebooks that can use one environment."""
        return blob_of(repr((self._blueprint, archives.content_hash(_files()))).encode()).digest[
            :16
        ]

    def pack(self, *, with_source: bool = True, with_pip: bool = False) -> bytes:
        """A zip file that Python can run."""
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
            bundle.writestr("__main__.py", (_HERE / "build.py").read_bytes())
            bundle.writestr("index.py", (_OURS / "packages" / "index.py").read_bytes())
            bundle.writestr(build.BLUEPRINT, json.dumps(self._blueprint))
            if with_source:
                bundle.writestr(build.SOURCE, source())
            else:
                bundle.writestr(build.FETCH, (_HERE / build.FETCH).read_bytes())
            pip = self._installed.get("pip") if with_pip else None
            for place, path in pip.files().items() if pip else ():
                if not place.endswith(".exe"):
                    bundle.writestr(place, path.read_bytes())
        return packed.getvalue()


def source() -> bytes:
    """nbcluster as it is installed here, since no index has it. Nodes need no frontend."""
    version = metadata.version("nbcluster")
    contents = {place: path.read_bytes() for place, path in sorted(_files().items())}
    described = f"Metadata-Version: 2.1\nName: nbcluster\nVersion: {version}\n"
    contents[f"nbcluster-{version}.dist-info/METADATA"] = described.encode()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for place, data in contents.items():
            member = tarfile.TarInfo(place)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _files() -> dict[str, Path]:
    paths = (*_OURS.rglob("*.py"), *_OURS.glob("*.yaml"))
    return {path.relative_to(_OURS.parent).as_posix(): path for path in paths}
