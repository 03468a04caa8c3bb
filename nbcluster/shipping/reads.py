"""Which of the notebook's names a cell reads before it assigns them itself."""

# ruff: noqa: N815 (NodeVisitor chooses the method names)

import ast
import re
from collections.abc import Iterable

from IPython.core.inputtransformer2 import TransformerManager

from nbcluster.shipping import bytecode

_MAGIC_CALLS = ("run_line_magic", "run_cell_magic", "system", "getoutput")


def to_python(cell: str) -> str:
    """Turn IPython syntax into Python, keeping line numbers."""
    body = cell.lstrip("\n")
    blank_lines = "\n" * (len(cell) - len(body))
    return blank_lines + str(TransformerManager().transform_cell(body))


class CellReads(ast.NodeVisitor):
    """Follows the cell in the order that it runs. When in doubt, a name counts as read."""

    def __init__(self, tree: ast.Module) -> None:
        # Each name read, with the names that are surely assigned by then.
        self.names: dict[str, frozenset[str]] = {}
        # The cell, and the Python inside its magics.
        self.trees = [tree]
        self.shell_words: set[str] = set()
        self._assigned: set[str] = set()
        # A function reads its globals when it is used, not where it is defined.
        self._on_use: dict[str, list[str]] = {}
        self.visit(tree)

    def read(self, name: str) -> None:
        if name not in self._assigned:
            self.names.setdefault(name, frozenset(self._assigned))
        for inner in self._on_use.pop(name, []):
            self.read(inner)

    def _branch(self, nodes: Iterable[ast.AST | None]) -> set[str]:
        """Visit code that may not run, and return what is assigned if it does."""
        before = set(self._assigned)
        for node in nodes:
            if node:
                self.visit(node)
        after, self._assigned = self._assigned, before
        return after

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._assigned.add(node.id)
        else:
            self.read(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._assigned = self._branch([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        target = node.target if node.value else None
        self._assigned = self._branch([node.value, node.annotation, target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read(node.target.id)
        self._assigned = self._branch([node.value, node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)

    def visit_alias(self, node: ast.alias) -> None:
        self._assigned.add(node.asname or node.name.partition(".")[0])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._assigned = self._branch(node.body) & self._branch(node.orelse)

    def visit_For(self, node: ast.For) -> None:
        self.visit(node.iter)
        self._branch([node.target, *node.body])
        self._branch(node.orelse)

    def visit_While(self, node: ast.While) -> None:
        self._branch([node.test, *node.body])
        self._branch(node.orelse)

    def visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        outcomes = [self._branch([*node.body, *node.orelse])]
        outcomes += [self._branch([handler]) for handler in node.handlers]
        self._assigned = set.intersection(*outcomes) | self._branch(node.finalbody)

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        caught = ast.Name(node.name, ast.Store()) if node.name else None
        self._assigned = self._branch([node.type, caught, *node.body]) - {node.name}

    def visit_match_case(self, node: ast.match_case) -> None:
        self._branch([node.pattern, node.guard, *node.body])

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        for part in filter(None, [*node.decorator_list, node.args, node.returns]):
            self.visit(part)
        self._assigned.add(node.name)
        self._on_use.setdefault(node.name, []).extend(_globals_of(node))
        if node.decorator_list:
            self.read(node.name)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        for name in _globals_of(node):
            if name != node.name:
                self.read(name)
        self._assigned.add(node.name)

    def _visit_inner_scope(self, node: ast.expr) -> None:
        for name in _globals_of(ast.Expr(node)):
            self.read(name)

    visit_Lambda = visit_ListComp = visit_SetComp = _visit_inner_scope
    visit_DictComp = visit_GeneratorExp = _visit_inner_scope

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("get_ipython")), method) if method in _MAGIC_CALLS:
                texts = [str(a.value) for a in node.args if isinstance(a, ast.Constant)]
                if method.startswith("run_"):
                    magic, *texts = texts or [""]
                    if magic in ("time", "timeit", "prun", "capture"):
                        for text in texts:
                            self._visit_embedded_python(text, keeps_names=magic != "timeit")
                        return
                for text in texts:
                    self._visit_command(text)

    def _visit_embedded_python(self, text: str, *, keeps_names: bool) -> None:
        code = re.sub(r"^(\s*--?[a-z][\w-]*(\s+\d+\b)?)+\s*", "", text)
        try:
            tree = ast.parse(to_python(code))
        except SyntaxError:
            return  # The magic itself reports it.
        self.trees.append(tree)
        assigned = self._branch([tree])
        if keeps_names:
            self._assigned = assigned

    def _visit_command(self, text: str) -> None:
        for expansion in re.findall(r"\{[^{}]*\}|\$\w+", text):
            for name in re.findall(r"[^\W\d]\w*", expansion):
                self.read(name)
        for quoted, single, bare in re.findall(r""""([^"]*)"|'([^']*)'|([^\s<>|;]+)""", text):
            self.shell_words.add(quoted or single or bare)


def _globals_of(statement: ast.stmt) -> list[str]:
    module = ast.fix_missing_locations(ast.Module([statement], []))
    code = compile(module, "<cell>", "exec", dont_inherit=True)
    return [path[0] for path in bytecode.global_paths(code)]
