"""One value in a parcel of its own, which opens without the inputs of the cell that made it."""

from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.spec import Blob, Parcel
from nbcluster.shipping.packing import Packer
from nbcluster.shipping.unpacking import Unpacker, settle

# Of any other global that the value's code reads. Data sets stay behind.
_LARGEST_GLOBAL = 2**20


def pack_alone(
    value: object, namespace: Mapping[str, Any], store: Callable[[Bytes], Blob]
) -> Parcel:
    packer = Packer(namespace)
    packer.sends_settings = False
    packer.add("value", value)
    seen: set[str] = set()
    while names := sorted(packer.globals_read.keys() & namespace.keys() - seen):
        seen.update(names)
        for name in names:
            if id(namespace[name]) in packer.anchors or _is_light(namespace[name], namespace):
                packer.add("name", name, namespace[name])
    return packer.seal(store)


def _is_light(value: object, namespace: Mapping[str, Any]) -> bool:
    if isinstance(value, ModuleType | FunctionType | type):
        return True
    trial = Packer(namespace)
    try:
        trial.add(value)
    except Exception:
        return False
    return trial.size <= _LARGEST_GLOBAL or trial.weight_bytes > 0


def open_alone(
    parcel: Parcel, open_blob: Callable[[Blob], Bytes], namespace: Mapping[str, Any]
) -> Any:
    """The value's code sees the globals that came with it, and then those of `namespace`."""
    names = dict(namespace)
    unpacker = Unpacker(parcel, open_blob, names)
    (_, value), *others = unpacker.records()
    names.update((name, other) for _, name, other in others)
    settle(unpacker.filled)
    return value
