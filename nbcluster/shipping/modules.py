"""Finding the user's own modules, which the workers have not installed."""

import importlib.util
import linecache
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import cast

from nbcluster.shipping import bytecode

# Where modules from outside the notebook's folder are put in a trainer's.
OUTSIDE = ".nbcluster-modules"


@dataclass
class OwnModules:
    """Source files by their place in the trainer's folder, and the sys.path that finds them."""

    files: dict[str, Path] = field(default_factory=dict)
    import_paths: list[str] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)


def own_modules(names: Iterable[str], folder: Path) -> OwnModules:
    """These modules, if they are the user's own, and the user's own that they import."""
    importlib.invalidate_caches()
    found = OwnModules()
    todo = [name.partition(".")[0] for name in names]
    seen = {"", "__main__", "nbcluster", *sys.stdlib_module_names}
    while todo:
        if (name := todo.pop()) in seen:
            continue
        seen.add(name)
        for location in _locations(name):
            found.packages.add(name)
            root = location.parent
            place = os.path.relpath(root, folder) if root.is_relative_to(folder) else OUTSIDE
            if place not in found.import_paths:
                found.import_paths.append(place)
            for source in location.rglob("*.py") if location.is_dir() else [location]:
                found.files[os.path.normpath(place / source.relative_to(root))] = source
                try:
                    code = compile(source.read_bytes(), source, "exec", dont_inherit=True)
                except (SyntaxError, ValueError):
                    continue  # Importing it will say so, if the cell ever does.
                todo += bytecode.imported_modules(code)
                found.strings |= bytecode.strings(code)
    return found


def _locations(name: str) -> list[Path]:
    """A module's file or its package's folders, unless it is installed."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = list(spec.submodule_search_locations or [])
    if not places and spec.origin and spec.origin.endswith(".py"):
        places = [spec.origin]
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return [
        path
        for path in map(Path, map(os.path.abspath, places))
        if not any(path.is_relative_to(root) for root in installed)
    ]


def assigned_attributes(
    packages: set[str], namespace: Mapping[str, object]
) -> Iterator[tuple[ModuleType, str]]:
    """What earlier cells have set on these modules, as in `config.RATE = 0.5`.

    The workers import the files afresh, and would otherwise train with the value in the file.
    """
    # Entries with no modification time are cells, not files.
    entries = list(linecache.cache.values()) if packages else []
    cells = "".join("".join(entry[2]) for entry in entries if len(entry) > 1 and entry[1] is None)
    for name, attribute in sorted(set(re.findall(r"\b(\w+)\.(\w+) *[-+*/]?=(?!=)", cells))):
        module = namespace.get(name)
        is_own = isinstance(module, ModuleType) and module.__name__.partition(".")[0] in packages
        if is_own and attribute in vars(module):
            yield cast(ModuleType, module), attribute
