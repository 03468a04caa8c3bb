"""A compiler pass that sums a program's small arrays as one.

XLA makes one instruction of a step's sums, but on CPUs it then calls Gloo for each array, and each
call waits for several messages. A transformer has dozens of gradients.
"""

import importlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import cache_key, lib

from nbcluster.trainer.core.overrides import override

_HAS_HOOK = bool(lib.version >= (0, 10, 2))
# A larger array takes longer to send than to wait for, and is not worth a copy.
_MOST_VALUES = 2**16
# A larger program holds data, which would take long to print. A larger state is too much to copy.
_MOST_BYTES = 2**25
_SUMS = re.compile(
    r"^ *(?P<root>ROOT |)(?P<name>%\S+) = (?P<shapes>\(.*?\)) "
    r"all-reduce\((?P<operands>[^()]*)\)(?P<options>.*)$",
    re.MULTILINE,
)
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?:\{[\d,]*\})?")


class _Array(NamedTuple):
    name: str
    shape: str
    dtype: str
    size: int


def install() -> None:
    if not _HAS_HOOK:
        return
    hooks = importlib.import_module("jax.extend.xla")
    hooks.register_hlo_module_transformation(_transform, name="nbcluster", platforms="cpu")
    # No rank may find a program in its cache that was compiled without this.
    override(cache_key, "custom_hook", lambda original: f"{original()} fused sums")


def is_worth_a_copy(state: Sequence[Any]) -> bool:
    """Whether a step should keep its state from being donated, so that its sums are fused."""
    uses_gloo = jax.process_count() > 1 and jax.default_backend() == "cpu"
    return _HAS_HOOK and uses_gloo and sum(array.nbytes for array in state) <= _MOST_BYTES


def _transform(serialized: bytes) -> bytes | None:
    if len(serialized) > _MOST_BYTES or b"all-reduce" not in serialized:
        return None
    try:
        return _through_text(serialized)
    except Exception:
        # The text and its parser are private. What they cannot take, they cannot on any rank.
        return None


def _through_text(serialized: bytes) -> bytes | None:
    hlo = importlib.import_module("jaxlib._hlo")
    module = hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    options = hlo.HloPrintOptions()
    options.print_large_constants, options.print_operand_shape = True, False
    text = module.to_string(options)
    # XLA forgets what a changed program donates, though it has already left out the copies.
    donates = re.search("input_output_alias|buffer_donor", text.partition("\n")[0])
    if donates or (fused := _SUMS.sub(_fuse, text)) == text:
        return None
    return bytes(hlo.hlo_module_from_text(fused).as_serialized_hlo_module_proto())


def _fuse(match: re.Match[str]) -> str:
    names, shapes = re.findall(r"%[\w.-]+", match["operands"]), _SHAPE.finditer(match["shapes"])
    arrays = [
        _Array(name, shape[0], shape[1], math.prod(map(int, re.findall(r"\d+", shape[2]))))
        for name, shape in zip(names, shapes, strict=True)
    ]
    small = [
        at
        for at, array in enumerate(arrays)
        if 0 < array.size <= _MOST_VALUES and array.dtype == arrays[0].dtype
    ]
    return "\n".join(_instructions(match, arrays, small)) if len(small) > 1 else match[0]


def _instructions(match: re.Match[str], arrays: list[_Array], small: list[int]) -> Iterator[str]:
    """A bitcast keeps the order in memory, which is the same on all ranks."""
    own, dtype = f"{match['name']}.fused", arrays[0].dtype

    def flat(size: int) -> str:
        return f"{dtype}[{size}]{{0}}"

    for at in small:
        yield f"{own}.in{at} = {flat(arrays[at].size)} bitcast({arrays[at].name})"
    total = flat(sum(arrays[at].size for at in small))
    parts = ", ".join(f"{own}.in{at}" for at in small)
    yield f"{own} = {total} concatenate({parts}), dimensions={{0}}"

    large = [at for at in range(len(arrays)) if at not in small]
    operands = ", ".join([own, *(arrays[at].name for at in large)])
    if large:
        shapes = ", ".join([total, *(arrays[at].shape for at in large)])
        yield f"{own}.all = ({shapes}) all-reduce({operands}){match['options']}"
        yield f"{own}.sum = {total} get-tuple-element({own}.all), index=0"
    else:
        yield f"{own}.sum = {total} all-reduce({operands}){match['options']}"

    for index, at in enumerate(large, 1):
        yield f"{own}.out{at} = {arrays[at].shape} get-tuple-element({own}.all), index={index}"
    start = 0
    for at in small:
        end = start + arrays[at].size
        yield f"{own}.part{at} = {flat(end - start)} slice({own}.sum), slice={{[{start}:{end}]}}"
        yield f"{own}.out{at} = {arrays[at].shape} bitcast({own}.part{at})"
        start = end
    results = ", ".join(f"{own}.out{at}" for at in range(len(arrays)))
    yield f"{match['root']}{match['name']} = {match['shapes']} tuple({results})"
