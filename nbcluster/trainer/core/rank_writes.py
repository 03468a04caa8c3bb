"""Finding the statements of a cell in which only some ranks write files."""

import ast
import re

_RANK = re.compile(r"rank|chief|task_id|is_ma(in|ster)", re.IGNORECASE)
_WRITES = re.compile(
    r"save|dump|write|open|export|to_|download|retrieve|get_file|extract|copy|move|rename"
    r"|mkdir|makedirs|touch|rmtree|unlink|system|GFile"
)
_COMMUNICATES = re.compile(r"barrier|send|recv|broadcast|gather|scatter|reduce|sync|wait")


def meet_after_writes(body: list[ast.stmt], function: str) -> list[ast.stmt]:
    """Call `function` after each top-level statement that has an `if rank == 0: save(...)` in it.

    Only there are all ranks sure to pass in the same order. They are not if a condition on the
    rank communicates, so such a cell is left as it is.
    """
    calls = [_calls_by_rank(statement) for statement in body]
    if any(map(_COMMUNICATES.search, calls)):
        return body
    result = []
    for statement, called in zip(body, calls, strict=True):
        result.append(statement)
        if _WRITES.search(called) and statement is not body[-1]:
            call = ast.Expr(ast.Call(ast.Name(function, ast.Load()), [], []))
            result.append(ast.fix_missing_locations(ast.copy_location(call, statement)))
    return result


def _calls_by_rank(statement: ast.stmt) -> str:
    """The names of the functions that it calls under a condition on the rank."""
    conditions = (node for node in ast.walk(statement) if isinstance(node, ast.If))
    return " ".join(
        getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        for condition in conditions
        if _RANK.search(ast.unparse(condition.test))
        for node in ast.walk(condition)
        if isinstance(node, ast.Call)
    )
