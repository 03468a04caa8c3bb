"""JAX's part in checkpoints. Pytrees need none: a snapshot holds whatever a loop has rebound."""

import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from nbcluster.trainer.backends.jax.loop_state import LoopState, nnx_classes
from nbcluster.trainer.checkpoint.snapshot import OtherWeightsError, Role, Way
from nbcluster.trainer.host.checkpoint_state import HostState

_PLAIN = (bool, int, float, str, jax.Array)


class JaxState(HostState):
    """It adds the objects of Flax NNX, which are changed in place."""

    # Of the `nbcluster.epochs` loop that saves, or last did.
    loop: LoopState | None = None

    def role(self, value: object) -> Role | None:
        return "holder" if _is_nnx(value) else super().role(value)

    def trained(self) -> object:
        return self.loop and self.loop.now()

    def for_the_user(self, trained: object) -> object:
        return self.loop.now() if self.loop and trained is self.loop.first else trained

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        of_nnx = {(way, path): _read(node) for way, path, node in _nodes(holders) if _is_nnx(node)}
        own = {"nnx": of_nnx, "shapes": self.loop and self.loop.shapes}
        return super().save(_of_keras(holders)) | own

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        if self.loop and saved["shapes"] not in (None, self.loop.shapes):
            raise OtherWeightsError("the arrays in the loop's `state` have other shapes")
        if not super().load(_of_keras(holders), saved, spared):
            return False
        for way, path, node in _nodes(holders):
            if (way, path) not in saved["nnx"]:
                continue
            if isinstance(node, nnx_classes("Variable")):
                set_raw_value(node, saved["nnx"][way, path])
            else:
                vars(node).update(saved["nnx"][way, path])
        return True


def raw_value(variable: Any) -> Any:
    """With none of its hooks. Before Flax 0.12.1 it was an attribute."""
    is_new = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if is_new else variable.raw_value


def set_raw_value(variable: Any, value: Any) -> None:
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def _is_nnx(value: object) -> bool:
    return issubclass(type(value), nnx_classes("Pytree", "Object", "Variable"))


def _of_keras(holders: Mapping[Way, Any]) -> dict[Way, Any]:
    return {way: holder for way, holder in holders.items() if not _is_nnx(holder)}


def _nodes(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, Any, Any]]:
    for way, holder in holders.items():
        for path, node in sys.modules["flax.nnx"].iter_graph(holder) if _is_nnx(holder) else ():
            yield way, path, node


def _read(node: Any) -> Any:
    """A module's own attributes include the switches that `eval` and `train` set."""
    if isinstance(node, nnx_classes("Variable")):
        return raw_value(node)
    return {name: value for name, value in vars(node).items() if isinstance(value, _PLAIN)}
