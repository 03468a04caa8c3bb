"""Whether a cell still has the models and the data that a stored checkpoint was trained with."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from nbcluster.trainer.checkpoint.snapshot import Outline, fingerprint_of_array

# A smaller array is more likely a list of scores, or of settings, than data.
_FEWEST_ITEMS, _MOST_PARTS = 64, 8

# By name: the shape, and for one of the notebook's own arrays a hash of its values.
Arrays = dict[str, tuple[tuple[int, ...], bytes | None]]


def arrays_in(
    namespace: Mapping[str, Any], inputs: Mapping[str, Any], *, with_shares: bool
) -> Arrays:
    """What the cell has computed may differ in its last digits, so only its shape counts, and
    only `with_shares`: it may be one rank's share of the data."""
    found: Arrays = {}
    for name, value in list(namespace.items()):
        is_input = name in inputs and inputs[name] is value
        for label, array in _arrays(name, value) if is_input or with_shares else ():
            with contextlib.suppress(Exception):
                if np.prod(shape := tuple(map(int, array.shape))) >= _FEWEST_ITEMS:
                    found[label] = shape, _hash(array) if is_input else None
    return found


def numbers_in(namespace: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, float]:
    """The notebook's own, that the cell has left as they were."""
    numbers = {name: value for name, value in inputs.items() if type(value) in (bool, int, float)}
    return {f"`{name}`": numbers[name] for name in numbers if namespace.get(name) is numbers[name]}


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is tuple and len(value) <= _MOST_PARTS:
        for index, part in enumerate(value):
            yield from _arrays(f"{name}[{index}]", part)
    elif hasattr(type(value), "__array__") and not name.startswith("_"):
        yield name, value


def _hash(value: Any) -> bytes | None:
    """A table goes column by column, since as a whole it would be copied."""
    columns = [column for _, column in value.items()] if hasattr(value, "columns") else [value]
    arrays = (np.asanyarray(column) for column in columns)
    return b"".join(fingerprint_of_array(a) for a in arrays if not a.dtype.hasobject) or None


def of_arrays(before: Arrays, now: Arrays) -> Iterator[str]:
    for name in sorted(before.keys() & now.keys()):
        (old_shape, old_hash), (shape, digest) = before[name], now[name]
        if shape != old_shape:
            yield f"`{name}` has the shape {shape}, where it had {old_shape}"
        elif old_hash and digest and digest != old_hash:
            yield f"`{name}` has other values"


def of_model(name: str, before: Outline, now: Outline) -> Iterator[str]:
    """Only the first part that differs, since it shifts or reshapes those after it."""
    for old, new in zip_longest(before["parts"], now["parts"], fillvalue="nothing"):
        if old != new:
            yield f"{name} has {new}, where it had {old}"
            return


def of_settings(name: str, before: Outline, now: Outline) -> Iterator[str]:
    for key, old, new in of_numbers(before["settings"], now["settings"]):
        yield f"{key} in {name} at {old:g}, not {new:g}"


def of_options(name: str, before: Outline, now: Outline) -> Iterator[str]:
    for key, old, new in of_numbers(before["options"], now["options"]):
        yield f"{key} in {name} from {old:g} to {new:g}"


def of_numbers(old: dict[str, float], new: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    pairs = ((key, old[key], new[key]) for key in sorted(old.keys() & new.keys()))
    # By their text, so that NaN equals itself.
    return (pair for pair in pairs if pair[1] != pair[2] and repr(pair[1]) != repr(pair[2]))
