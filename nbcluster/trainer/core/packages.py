"""The trainer's overlay, and the notebook's packages that are not in it until they are imported."""

import os
import re
import site
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from importlib import invalidate_caches, machinery, metadata
from pathlib import Path
from types import CodeType
from typing import Any, cast

from packaging.utils import canonicalize_name

from nbcluster.packages import advice
from nbcluster.packages.archives import SCRIPTS
from nbcluster.packages.overlay import OVERLAY
from nbcluster.protocol.orders import Execute, Importing
from nbcluster.protocol.packages import Package
from nbcluster.trainer.core.channel import Channel


class _CachingLoader(machinery.SourceFileLoader):
    """Bytecode is off for the sake of the user's folder, but a library loads slowly without."""

    def get_code(self, fullname: str) -> CodeType | None:
        sys.dont_write_bytecode = False
        try:
            return super().get_code(fullname)
        finally:
            sys.dont_write_bytecode = True


class _Described(metadata.Distribution):
    """An absent package, for code that looks for plugins or asks for a version."""

    def __init__(self, package: Package, overlay: Path) -> None:
        self._overlay = overlay
        self._texts = {
            "METADATA": f"Name: {package.name}\nVersion: {package.version}\n",
            "entry_points.txt": package.entry_points,
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return self._overlay / path


class _Promise(machinery.ModuleSpec):
    """An absent package's module. Libraries look for dozens that they never load, so it is fetched
    only when it is loaded, or someone asks where it is."""

    def __init__(self, name: str, fetch: Callable[[], machinery.ModuleSpec | None]) -> None:
        super().__init__(name, cast(Any, self))
        self._fetch = fetch
        del self.origin, self.submodule_search_locations

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in ("origin", "submodule_search_locations"):
            raise AttributeError(attribute)
        return vars(self)[attribute] if self._keep() else None

    def create_module(self, spec: machinery.ModuleSpec) -> Any:
        if not self._keep():
            raise ModuleNotFoundError(f"No module named {self.name!r}", name=self.name)
        return self.loader and self.loader.create_module(self)

    def exec_module(self, module: object) -> None:
        """Never called, since by then this is the real module's spec."""

    def _keep(self) -> bool:
        if self.loader is cast(Any, self) and (real := self._fetch()):
            vars(self).update(vars(real))
        return self.loader is not cast(Any, self)


class Packages:
    """It is the first of Python's finders, and fills the overlay in time."""

    def __init__(self, channel: Channel, scratch: Path) -> None:
        self._channel, self._overlay = channel, scratch / OVERLAY
        self._absent: dict[str, Package] = {}
        self._by_module: dict[str, list[str]] = {}
        self._problems: dict[str, str] = {}
        self._run = ""
        self._say: Callable[[str], None] = lambda text: None
        self._path_files: set[Path] = set()
        self._asking = threading.RLock()
        os.register_at_fork(after_in_child=self.end)
        sys.meta_path.insert(0, self)

    def begin(self, order: Execute, say: Callable[[str], None]) -> None:
        self._run, self._say, self._problems = order.spec.id, say, {}
        self._absent, self._by_module = {package.name: package for package in order.absent}, {}
        for package in order.absent:
            for module in package.modules:
                self._by_module.setdefault(module, []).append(package.name)
        # So that `import google.cloud.storage` gets past `google`.
        for module in self._by_module:
            parents = module.split(".")[:-1]
            for depth in range(1, len(parents) + 1):
                self._overlay.joinpath(*parents[:depth]).mkdir(exist_ok=True)
        self._refresh()

    def end(self) -> None:
        self._absent, self._by_module = {}, {}

    def find_spec(self, name: str, path: Any = None, target: object = None) -> "_Promise | None":
        is_absent = any(package in self._absent for package in self._by_module.get(name, ()))
        return _Promise(name, lambda: self._fetch(name, path)) if is_absent else None

    def _fetch(self, name: str, path: Any) -> machinery.ModuleSpec | None:
        with self._asking:
            for package in self._by_module.pop(name, ()):
                if package in self._absent:
                    answer = self._channel.ask(Importing(self._run, package))
                    for provided in answer.packages:
                        self._absent.pop(provided, None)
                    if answer.problem:
                        self._problems[name] = answer.problem
                        self._say(answer.problem)
                    self._refresh()
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if getattr(context, "path", sys.path) is sys.path:
            for name, package in list(self._absent.items()):
                if wanted is None or canonicalize_name(wanted) == name:
                    yield _Described(package, self._overlay)

    def advice(self, error: BaseException) -> str:
        """For an error that may come of a package."""
        cause: BaseException | None = error
        seen = set()
        while cause and id(cause) not in seen:
            seen.add(id(cause))
            if isinstance(cause, ModuleNotFoundError) and cause.name in self._problems:
                return f"\n{self._problems[cause.name]}"
            if isinstance(cause, ImportError | OSError) and (
                text := advice.missing_library(str(cause), _package_of(cause))
            ):
                return text
            cause = cause.__cause__ or cause.__context__
        return ""

    def _refresh(self) -> None:
        invalidate_caches()
        for file in sorted(set(self._overlay.glob("*.pth")) - self._path_files):
            self._path_files.add(file)
            site.addpackage(str(self._overlay), file.name, None)


def enter_overlay(scratch: Path) -> None:
    """In the place of the fork server's, which may have another notebook's packages too."""
    (overlay := scratch / OVERLAY).mkdir(exist_ok=True)
    servers, *others = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(overlay), *others])
    os.environ["PATH"] = os.pathsep.join([str(overlay / SCRIPTS), *os.get_exec_path()])
    sys.path[:] = [str(overlay), *(path for path in sys.path if path != servers)]
    sys.path_hooks.insert(0, _finder_in((servers, str(overlay))))


def _finder_in(overlays: tuple[str, ...]) -> Callable[[str], Any]:
    make = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_CachingLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def finder(path: str) -> Any:
        if not path.startswith(overlays):
            raise ImportError(path)
        return make(path)

    return finder


def _package_of(error: BaseException) -> str:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    files.append(getattr(error, "path", None) or "")
    found = (re.search(r"-packages/(\w+)", file) for file in reversed(files))
    return next((match[1] for match in found if match), "the cell")
