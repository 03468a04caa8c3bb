"""The device meshes of a trainer. Only a cell that has one can have sharded tensors."""

import sys
import weakref
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import RunSpec
from nbcluster.trainer.core.overrides import override

# The names of its dimensions, and their sizes.
Outline = tuple[tuple[str, ...] | None, tuple[int, ...]]


class Meshes:
    def __init__(self) -> None:
        self._made: list[weakref.ref[Any]] = []
        # The same on every rank, unlike which of them have been collected.
        self.are_in_use = False

    def install(self) -> None:
        override(DeviceMesh, "__init__", partial(Meshes._note, self))

    def begin(self, spec: RunSpec) -> None:
        if self.are_in_use and "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor import debug

            # It would hand a new tensor an equal mesh of an earlier cell, whose groups are gone.
            debug._clear_sharding_prop_cache()
        self.are_in_use &= bool(spec.kept)
        self._made = [weakref.ref(mesh) for mesh in self._live() if self.are_in_use]

    def group_names(self) -> set[str]:
        """Of the process groups that values left on the workers may need."""
        return {name for mesh in self._live() for name in getattr(mesh, "_dim_group_names", ())}

    def find(self, outline: Outline) -> Any:
        """This pass's mesh in the place of one that was saved, which may have had other sizes."""
        names, shape = outline
        alike = [
            mesh
            for mesh in reversed(self._live())
            if spans_the_gang(mesh) and (mesh.mesh_dim_names, mesh.ndim) == (names, len(shape))
        ]
        if not alike:
            raise ClusterError(
                f"The checkpoint is sharded over a device mesh with the dimensions {names or shape}"
                ", and the cell has made none like it before its training loop. Shard the model "
                "in the same way for any number of workers."
            )
        return next((mesh for mesh in alike if tuple(mesh.shape) == shape), alike[0])

    def _note(self, original: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        self._made.append(weakref.ref(mesh))
        self.are_in_use = True

    def _live(self) -> list[Any]:
        return [mesh for reference in self._made if (mesh := reference()) is not None]


def outline_of(mesh: Any) -> Outline:
    if not spans_the_gang(mesh):
        # Other ranks may have other values under the same name, as in a pipeline.
        raise ClusterError("A tensor is sharded over only some of the ranks.")
    return mesh.mesh_dim_names, tuple(mesh.shape)


def spans_the_gang(mesh: Any) -> bool:
    return bool(mesh.size() == torch.distributed.get_world_size())
