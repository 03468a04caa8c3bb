"""Writing a trial's values into the cell."""

import ast
import dis
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from nbcluster.client.submit.parsing import parse_cell
from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.bytecode import global_paths
from nbcluster.shipping.reads import CellReads


class CellTemplate:
    """A cell in which some names have the trial's value from its first line to its last."""

    def __init__(self, source: str, names: Collection[str]) -> None:
        self._python, self._tree = parse_cell(source, "<cell>")
        self._names = names
        self._literals: dict[str, ast.expr] = {}
        others = [statement for statement in self._tree.body if not self._take(statement)]
        reads = CellReads(ast.Module(others, []))
        self.reads = set(reads.names)
        # The cell, and the Python inside its magics.
        for tree in reads.trees:
            code = compile(tree, "<cell>", "exec", dont_inherit=True)
            self.reads.update(path[0] for path in global_paths(code))
            for name, line in _bindings(code, names, is_cell=True):
                where = f"on line {line}" if tree.body is others else "inside a magic"
                raise _rebound(name, f"The cell binds `{name}` {where}")

    @property
    def replaced(self) -> dict[str, Any]:
        """The values that the cell itself gives."""
        return {name: ast.literal_eval(node) for name, node in self._literals.items()}

    def check_functions(self, sent: Mapping[str, object], namespace: Mapping[str, Any]) -> None:
        for value in sent.values():
            if isinstance(value, FunctionType) and value.__globals__ is namespace:
                for name, _ in _bindings(value.__code__, self._names, is_cell=False):
                    raise _rebound(name, f"The function `{value.__name__}` binds `{name}`")

    def fill(self, params: Mapping[str, Any]) -> str:
        # The tree counts columns in bytes.
        lines = self._python.encode().splitlines(keepends=True) or [b""]
        for name, node in reversed(self._literals.items()):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            value = f"{params[name]!r}".encode()
            if last > first:
                value = b"(" + value + b"\n" * (last - first) + b")"
            whole = lines[first][: node.col_offset] + value + lines[last][node.end_col_offset :]
            lines[first : last + 1] = whole.splitlines(keepends=True)
        self._open_with(lines, "; ".join(f"{n} = {v!r}" for n, v in params.items()).encode())
        return b"".join(lines).decode()

    def _open_with(self, lines: list[bytes], bindings: bytes) -> None:
        """Where possible on a line that is there, so that tracebacks keep their line numbers."""
        futures = [
            node
            for node in self._tree.body
            if isinstance(node, ast.ImportFrom) and node.module == "__future__"
        ]
        if futures:
            row, column = (futures[-1].end_lineno or 1) - 1, futures[-1].end_col_offset
            lines[row] = lines[row][:column] + b"; " + bindings + lines[row][column:]
        elif lines[0].lstrip()[:1] in (b"", b"#"):
            lines[0] = bindings + lines[0]
        elif hasattr(self._tree.body[0], "body") or isinstance(self._tree.body[0], ast.Match):
            lines.insert(0, bindings + b"\n")
        else:
            lines[0] = bindings + b"; " + lines[0]

    def _take(self, statement: ast.stmt) -> bool:
        """Note the first `NAME = literal` of each swept name."""
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                is_first = name in self._names and name not in self._literals
                if is_first and value and _is_literal(value):
                    self._literals[name] = value
                    return True
        return False


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True


def _bindings(
    code: CodeType, names: Collection[str], *, is_cell: bool
) -> Iterator[tuple[str, int | None]]:
    """Compiled code shows every way to bind a global, and tells it from a function's own name."""
    operations = ["STORE_GLOBAL", "DELETE_GLOBAL", *["STORE_NAME", "DELETE_NAME"] * is_cell]
    for instruction in dis.get_instructions(code):
        if instruction.opname in operations and instruction.argval in names:
            yield (
                instruction.argval,
                instruction.positions.lineno if instruction.positions else None,
            )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bindings(constant, names, is_cell=False)


def _rebound(name: str, what: str) -> ClusterError:
    return ClusterError(
        f"{what}, which would overwrite the trial's value. A sweep replaces one unindented "
        f"`{name} = literal`. Remove the other binding, or give it another name."
    )
