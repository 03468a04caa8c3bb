"""Which of a function's item assignments and `+=` may change something that outlives its call."""

import dis
import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from types import CodeType

_MAKES_A_VALUE = re.compile("CALL|BUILD_|LIST_|LOAD_CONST|LOAD_SMALL_INT|BINARY_OP")


def changed_in_place(code: CodeType, shared: Collection[str]) -> Iterator[str]:
    """The name with which each such target begins. `shared` are the arguments that outlive it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = {*code.co_varnames, *code.co_cellvars} - {*shared, *_maybe_views(steps)}
    # A target begins where the instruction that changes it does.
    starts: dict[object, str] = {}
    for step in steps:
        place = step.positions and (step.positions.lineno, step.positions.col_offset)
        if re.match("LOAD_(FAST|DEREF|GLOBAL)", step.opname):
            starts.setdefault(place, _names(step)[0])
        elif _is_a_change(step) and (name := starts.get(place, "a value")) not in own:
            yield name


def _is_a_change(step: dis.Instruction) -> bool:
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _maybe_views(steps: list[dis.Instruction]) -> Iterator[str]:
    """Locals that are ever given anything but a new value, such as a slice of an attribute."""
    for before, step in pairwise(steps):
        if re.match("STORE_(FAST|DEREF)", step.opname):
            is_new = _MAKES_A_VALUE.match(before.opname) and before.argrepr != "[]"
            yield from _names(step)[bool(is_new) :]


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """Newer Pythons handle two locals at once."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
