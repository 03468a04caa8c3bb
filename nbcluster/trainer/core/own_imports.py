"""Where a trainer finds the user's own modules."""

import filecmp
import importlib
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from nbcluster.packages.installation import COMPILED, files_under
from nbcluster.protocol.spec import File
from nbcluster.shipping.modules import OUTSIDE


class OwnImports:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self._folder = str(root), folder
        self._ours: list[str] = []
        # The files of each package from outside the notebook's folder, as it was last sent.
        self._sent: dict[str, list[File]] = {}

    def reset(self, import_paths: list[str], files: list[File]) -> None:
        """Forget the user's modules, which may have been edited since the last cell."""
        outside, sent = self._folder / OUTSIDE, dict[str, list[File]]()
        for file in files:
            if (parts := file.path.split("/"))[0] == OUTSIDE and "-" not in parts[1]:
                sent.setdefault(parts[1], []).append(file)
        # A worker's own copy stays loaded until it is edited, as it may be slow to import.
        self._forget({Path(n).stem for n in sent if self._sent.get(n, sent[n]) != sent[n]})
        self._sent |= sent
        sys.path[:] = system = [path for path in sys.path if path not in self._ours]
        importlib.invalidate_caches()
        if overruled := {Path(name).stem for name in sent if _is_overruled(outside / name)}:
            self._forget(overruled)
        inside = [str(self._folder / path) for path in import_paths if path != OUTSIDE]
        self._ours = [str(self._folder), *inside, str(outside)]
        # A worker's equal copy knows its surroundings, such as a folder beside the package.
        at = len(self._ours) if overruled else -1
        sys.path[:] = [*self._ours[:at], *system, *self._ours[at:]]
        importlib.invalidate_caches()

    def _forget(self, packages: set[str]) -> None:
        for name, module in list(sys.modules.items()):
            is_module = issubclass(type(module), ModuleType)
            attributes = object.__getattribute__(module, "__dict__") if is_module else {}
            place = attributes.get("__file__") or str(attributes.get("__path__", ""))
            # Compiled code loads only once in a process.
            is_sent = self._root in place or name.partition(".")[0] in packages
            if is_sent and not place.endswith(COMPILED):
                del sys.modules[name]


def _is_overruled(sent: Path) -> bool:
    """Whether the worker has another version, which would hide one that works here."""
    spec = find_spec(sent.stem)
    if not (places := spec and list(spec.submodule_search_locations or [spec.origin or ""])):
        return False
    own = Path(places[0])
    pairs = [(path, own / path.relative_to(sent)) for path in files_under(sent)]
    names = (path.name for path, _ in pairs if path.name.endswith(COMPILED))
    # An extension names its platform, as in fast.cpython-312-darwin.so.
    if any(n.count(".") > 1 and n[n.index(".") :] not in EXTENSION_SUFFIXES for n in names):
        return False
    return not all(copy.is_file() and filecmp.cmp(path, copy, False) for path, copy in pairs)
