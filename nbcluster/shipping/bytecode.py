"""What compiled code refers to."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def global_paths(code: CodeType) -> list[tuple[str, ...]]:
    """Each global that the code reads, with the attributes taken of it: `a.b.c` is (a, b, c)."""
    paths: list[list[str]] = []
    for part in _with_nested(code):
        # A class body reads its own attributes as it reads globals.
        own: set[str] = set()
        chained = False
        for instruction in dis.get_instructions(part):
            operation, name = instruction.opname, instruction.argval
            if operation == "LOAD_GLOBAL" or (operation == "LOAD_NAME" and name not in own):
                paths.append([name])
                chained = True
            elif chained and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                paths[-1].append(name)
            elif operation != "EXTENDED_ARG":
                chained = False
                if operation == "STORE_NAME":
                    own.add(name)
    return list(dict.fromkeys(map(tuple, paths)))


def names(code: CodeType) -> set[str]:
    """Every global and attribute that the code names."""
    return {name for part in _with_nested(code) for name in part.co_names}


def imported_modules(code: CodeType) -> set[str]:
    """The top-level packages that the code imports by absolute name."""
    found = set()
    for part in _with_nested(code):
        instructions = [i for i in dis.get_instructions(part) if i.opname != "EXTENDED_ARG"]
        for level, instruction in zip(instructions, instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME" and level.argval == 0:
                found.add(instruction.argval.partition(".")[0])
    return found


def strings(code: CodeType) -> set[str]:
    """String constants, other than those used only to index, as in `digits["data"]`."""
    found: set[str] = set()
    for part in _with_nested(code):
        instructions = [i for i in dis.get_instructions(part) if i.opname != "EXTENDED_ARG"]
        for instruction, following in pairwise(instructions):
            is_index = following.opname.endswith("_SUBSCR") or following.argrepr == "[]"
            # These take tuples of keyword, key or import names.
            is_names = following.opname in ("BUILD_CONST_KEY_MAP", "IMPORT_NAME", "CALL_KW")
            is_constant = instruction.opname in ("LOAD_CONST", "RETURN_CONST")
            if is_constant and not is_index and not is_names:
                value = instruction.argval
                members = value if isinstance(value, tuple | frozenset) else [value]
                found.update(member for member in members if isinstance(member, str))
    return found
