"""Which of the notebook's packages a cell is seen to import."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import psutil
from packaging.utils import canonicalize_version

from nbcluster.packages.environment import Environment
from nbcluster.packages.requirements import closure, release
from nbcluster.protocol.packages import Package

# What a trainer pickles and runs a cell with.
_ALWAYS = ("cloudpickle", "IPython", "numpy")
_STARTS_PROGRAMS = {"system", "getoutput", "run_cell_magic", "subprocess", "Popen", "popen"}
_IMPORTS_BY_NAME = {"import_module", "__import__"}
_SCRIPT = re.compile(r"^\[console_scripts\]\n((?:[^\[].*\n?)*)", re.MULTILINE)


@dataclass
class Mentions:
    """What a cell's code, and the user's own modules, name."""

    modules: set[str]
    names: set[str]
    strings: set[str]


def packages_of(mentions: Mentions, environment: Environment) -> set[str]:
    """Whatever this misses is fetched when the cell imports it, if the kernel is still there."""
    modules, packages = {*mentions.modules, *_ALWAYS}, environment.catalog.packages
    found = set()
    if mentions.names & _IMPORTS_BY_NAME:
        modules |= mentions.strings
    if mentions.names & _STARTS_PROGRAMS:
        # Another process cannot ask for what it lacks.
        text = " ".join(mentions.strings)
        modules |= set(re.findall(r"-m +([\w.]+)", text))
        words = set(re.findall(r"[\w.-]+", text))
        found |= {name for name, each in packages.items() if not words.isdisjoint(_scripts(each))}
    tops = {module.partition(".")[0] for module in modules}
    parts = {part for name in modules | mentions.names for part in name.split(".")}
    for module, names in environment.providers.items():
        top, *inner = module.split(".")
        # Under a namespace package such as `google`, only those whose own part is named.
        if top in tops and parts.issuperset(inner):
            found.update(names)
    return found - {"nbcluster"}


def editables_of(modules: Iterable[str], environment: Environment) -> set[str]:
    names = (name for module in modules for name in environment.providers.get(module, ()))
    return {name for name in names if environment.catalog.packages[name].is_editable}


def replaced(packages: Iterable[str], environment: Environment) -> Iterator[str]:
    """A notice for each that this kernel has loaded in another version than is now on disk."""
    # The system gives its start only to within a second or two.
    began, made = (psutil.Process().create_time() + 2) * 1e9, dict(environment.listing)
    for name in sorted(closure(packages, environment.catalog.packages)):
        installation = environment.installations[name]
        package = installation.package
        modules = package.modules if made[str(installation.folder)] > began else []
        loaded = (vars(module) for module in map(sys.modules.get, modules) if module)
        version = next((str(each["__version__"]) for each in loaded if "__version__" in each), "")
        if version and canonicalize_version(release(version)) != canonicalize_version(
            release(package.version)
        ):
            yield (
                f"The workers use {package}, as it is now installed, but this kernel has loaded "
                f"{version}. Restart the kernel to have the same here."
            )


def _scripts(package: Package) -> Iterator[str]:
    for section in _SCRIPT.findall(package.entry_points):
        yield from re.findall(r"^([\w.-]+) *=", section, re.MULTILINE)
