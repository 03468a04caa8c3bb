"""One rank's packages: those that its cell is seen to import, and those that it turns out to."""

import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from nbcluster.cluster.worker.provisioning import Provision, Provisioner
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.packages.requirements import is_framework
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Provided
from nbcluster.protocol.packages import Package
from nbcluster.protocol.spec import FRAMEWORK_MODULES, RunSpec


class RunPackages:
    def __init__(
        self,
        provisioner: Provisioner,
        spec: RunSpec,
        say: Callable[[str], None],
        make_room: Callable[[int], Awaitable[None]],
    ) -> None:
        self._provisioner, self._spec, self._say = provisioner, spec, say
        self._make_room = make_room
        # None if the notebook's packages do not travel.
        self.provision: Provision | None = None

    @property
    def folders(self) -> Mapping[Path, Package]:
        return self.provision.folders if self.provision else {}

    async def provide(self, modules_met: Callable[[], Awaitable[set[str]]]) -> None:
        """A package that does not come is an error only if the cell does import it."""
        if needs := self._spec.needs:
            comparison = await self._provisioner.compare(needs)
            self.provision = Provision(self._spec.id, needs, comparison, self._say, self._make_room)
            await self._provisioner.provide(self.provision, needs.packages)
            # A framework also loads what it does not require, such as SciPy, before any cell.
            if others := [p for p in self._absent(self.provision) if comparison.own(p.name)]:
                met = await modules_met()
                loaded = [package.name for package in others if met.intersection(package.modules)]
                await self._provisioner.provide(self.provision, self._getable(loaded))
            for name, problem in self.provision.problems.items():
                if comparison.own(name) or is_framework(name):
                    self._say(problem)
        for module in FRAMEWORK_MODULES[self._spec.framework]:
            self._require(module)

    async def hand_to(self, trainer: TrainerProcess) -> None:
        if self.provision:
            trainer.builds |= self.provision.builds
            trainer.imported |= self.provision.imported
            await trainer.add_packages(self.provision.folders)

    def absent(self, trainer: TrainerProcess) -> list[Package]:
        if not (provision := self.provision):
            return []
        there, own = (
            {package.name for package in trainer.packages.values()},
            provision.comparison.own,
        )
        packages = [package for package in self._absent(provision) if package.name not in there]
        getable = set(self._getable([package.name for package in packages]))
        return [replace(p, requires=[]) for p in packages if p.name in getable or own(p.name)]

    async def provide_late(self, trainer: TrainerProcess, name: str) -> Provided:
        provision = self.provision
        assert provision
        if not self._getable([name]):
            own, wanted = provision.comparison.own(name), provision.comparison.differing[name]
            problem = (
                f"The worker on {socket.gethostname()} uses its own {own} in place of {wanted}, "
                "which needs a framework that the cell does not name. Import it by name."
            )
            return Provided([name], problem)
        await self._provisioner.provide(provision, [name])
        await self.hand_to(trainer)
        arrived = [package.name for package in provision.folders.values()]
        return Provided([name, *arrived], provision.problems.get(name))

    def _absent(self, provision: Provision) -> list[Package]:
        there = {*(each.name for each in provision.folders.values()), *provision.needs.with_files}
        differing = provision.comparison.differing.values()
        return [
            each for each in differing if each.name not in there and not is_framework(each.name)
        ]

    def _getable(self, names: list[str]) -> list[str]:
        """Libraries look for every framework, so one comes only if the user's code names it."""
        assert self.provision
        frameworks, asked = self.provision.comparison.with_a_framework, self.provision.imported
        return [name for name in names if frameworks[name] <= asked]

    def _require(self, module: str) -> None:
        provision = self.provision
        if provision and any(module in package.modules for package in provision.folders.values()):
            return
        if not find_spec(module):
            invalidate_caches()
        if find_spec(module):
            return
        if provision and module in provision.problems:
            raise ClusterError(provision.problems[module])
        fix = (
            f"Run `%pip install {module}` in the notebook, and the workers follow"
            if provision
            else f"The setting nbcluster.ship.packages is off, so install it with {sys.executable}"
        )
        raise ClusterError(
            f"The cell needs {module}, which the worker on {socket.gethostname()} lacks. {fix}."
        )
