"""Finding the user's own modules, which the workers have not installed."""

import importlib.util
import linecache
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from nbcluster.packages import environment
from nbcluster.packages.environment import SITE_FOLDERS
from nbcluster.packages.installation import files_under
from nbcluster.shipping import bytecode

# Where modules from outside the notebook's folder are put in a trainer's.
OUTSIDE = ".nbcluster-modules"
_LARGEST_DATA = 2**26
_LOADED_FIRST = {"keras", "numpy", "tensorflow", "torch"}
_ASSIGNMENT = re.compile(r"\b(\w+)\.(\w+)(?:(?:\.\w+|\[[^\]\n]*\])* *[-+*/]?=(?!=)|\.update\()")


@dataclass
class Uses:
    """The packages that some code imports, and the globals and attributes that it names."""

    imports: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)


@dataclass
class OwnModules:
    """Source files by their place in the trainer's folder, and the sys.path that finds them."""

    files: dict[str, Path] = field(default_factory=dict)
    import_paths: list[str] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    # For each of those: its entries of `import_paths`, each with the file or folder that it is.
    locations: dict[str, list[tuple[str, Path]]] = field(default_factory=dict)
    # By the parts of each module's name.
    uses: dict[tuple[str, ...], Uses] = field(default_factory=dict)

    def reached_from(self, start: Uses) -> Uses:
        """A package travels whole, but a module runs only if something names each part of it."""
        found, unreached = Uses(set(start.imports), set(start.names)), dict(self.uses)
        while True:
            words = {word for name in found.imports | found.names for word in name.split(".")}
            if not (reached := [module for module in unreached if words.issuperset(module)]):
                return found
            for uses in map(unreached.pop, reached):
                found.imports |= uses.imports
                found.names |= uses.names


def own_modules(names: Iterable[str], folder: Path) -> OwnModules:
    """These modules, if they are the user's own, and the user's own that they import."""
    importlib.invalidate_caches()
    found = OwnModules()
    todo = [name.partition(".")[0] for name in names]
    seen = {"", "__main__", "nbcluster", *sys.stdlib_module_names}
    # A trainer has loaded these before any cell, so even an editable one travels as a package.
    seen |= _LOADED_FIRST & environment.current().providers.keys()
    while todo:
        if (name := todo.pop()) in seen:
            continue
        seen.add(name)
        for location in _locations(name, folder):
            found.packages.add(name)
            root = location.parent
            place = os.path.relpath(root, folder) if root.is_relative_to(folder) else OUTSIDE
            if place not in found.import_paths:
                found.import_paths.append(place)
            found.locations.setdefault(name, []).append((place, location))
            strings: set[str] = set()
            for source in location.rglob("*.py") if location.is_dir() else [location]:
                found.files[os.path.normpath(place / source.relative_to(root))] = source
                uses, its_strings = _read(source.read_bytes())
                todo += uses.imports
                parts = source.relative_to(root).with_suffix("").parts
                found.uses[tuple(part for part in parts if part != "__init__")] = uses
                strings |= its_strings
            found.strings |= strings
            for data in _named_data(location, strings):
                found.files[os.path.normpath(place / data.relative_to(root))] = data
    return found


@lru_cache(maxsize=8192)
def _read(source: bytes) -> tuple[Uses, set[str]]:
    try:
        code = compile(source, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return Uses(), set()  # Importing it will say so, if the cell ever does.
    return Uses(bytecode.imported_modules(code), bytecode.names(code)), bytecode.strings(code)


def _named_data(package: Path, strings: set[str]) -> Iterator[Path]:
    """Small files in a package that its code names, as in `Path(__file__).parent / "a.json"`."""
    names = {text.rpartition("/")[2] for text in strings}
    for path in files_under(package) if (package / "__init__.py").is_file() else ():
        if path.name in names and path.stat().st_size <= _LARGEST_DATA:
            yield path


def _locations(name: str, folder: Path) -> list[Path]:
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
    paths = map(Path, map(os.path.abspath, places))
    return [path for path in paths if not _is_installed(path, folder)]


def _is_installed(location: Path, folder: Path) -> bool:
    """Wherever it lies: a .pth file or PYTHONPATH may lead to another environment. An editable
    install is not, since no installer has put its files there."""
    root = location.parent
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    if root.name in SITE_FOLDERS or any(map(location.is_relative_to, sites)):
        return True
    if not root.is_dir():
        return False
    is_compiled = _recorded(root, root.stat().st_mtime_ns).get(location.name)
    # Plain Python that was installed beside the notebook is meant to go with it.
    return is_compiled is not None and (is_compiled or not root.is_relative_to(folder))


@lru_cache(maxsize=64)
def _recorded(root: Path, version: int) -> dict[str, bool]:
    """What installers have put in a folder, and whether each has compiled parts."""
    found: dict[str, bool] = {}
    for record in root.glob("*.dist-info/RECORD"):
        for line in record.read_text(errors="replace").splitlines():
            path = line.partition(",")[0]
            name = path.partition("/")[0]
            found[name] = found.get(name, False) or path.endswith((".so", ".pyd"))
    return found


def earlier_cells() -> str:
    # Entries with no modification time are cells, not files.
    entries = list(linecache.cache.values())
    return "".join("".join(entry[2]) for entry in entries if len(entry) > 1 and entry[1] is None)


def assigned_attributes(
    source: str, packages: set[str], namespace: Mapping[str, object]
) -> Iterator[tuple[Any, str]]:
    """What `source` sets on or in these packages' modules and classes, as in `config.RATE = 0.5`.

    The other side has its own import of the file, and would otherwise keep the value written there.
    """
    for name, attribute in sorted(set(_ASSIGNMENT.findall(source))):
        owner = namespace.get(name)
        if isinstance(owner, ModuleType | type) and attribute in vars(owner):
            home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
            if home.partition(".")[0] in packages:
                yield owner, attribute


def attributes_holding(packages: set[str], values: Iterable[object]) -> Iterator[tuple[Any, str]]:
    """Where these packages keep one of these objects, as after `from config import settings`."""
    wanted = {id(v) for v in values if not isinstance(v, ModuleType | type | FunctionType)}
    for name, module in list(sys.modules.items()) if packages else []:
        if name.partition(".")[0] in packages:
            yield from ((module, key) for key, value in vars(module).items() if id(value) in wanted)
