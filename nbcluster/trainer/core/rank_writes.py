"""Finding the statements of a cell in which only some ranks write files."""

import ast
import re

_RANK = re.compile(r"rank|chief|task_id|is_ma(in|ster)", re.IGNORECASE)
_WRITES = re.compile(
    r"save|dump|write|open|export|to_|download|retrieve|get_file|extract|copy|move|rename"
    r"|mkdir|makedirs|touch|rmtree|unlink|system|GFile"
)
_COMMUNICATES = re.compile(r"barrier|send|recv|broadcast|gather|scatter|reduce|sync|wait")

# These libraries write on rank 0 alone, with no condition to be seen in the cell.
_LIBRARY_WRITES = {"train", "save_model", "save_pretrained", "save_state", "save_metrics"}
_READS = re.compile(r"from_pretrained|load|open|read|listdir|glob|iterdir|exists|pipeline|system")


def meet_after_writes(body: list[ast.stmt], function: str) -> list[ast.stmt]:
    """Call `function` after each top-level statement that has an `if rank == 0: save(...)` in it,
    and before one that may read what a library has saved.

    Only there are all ranks sure to pass in the same order. They are not if a condition on the
    rank communicates, so such a cell is left as it is.
    """
    calls = [_calls_by_rank(statement) for statement in body]
    if any(map(_COMMUNICATES.search, calls)):
        return body
    result = []
    has_unshared = False
    for statement, following, called in zip(body, body[1:], calls, strict=False):
        result.append(statement)
        has_unshared |= not _LIBRARY_WRITES.isdisjoint(_calls(statement))
        if _WRITES.search(called) or (has_unshared and _reads_files(following)):
            has_unshared = False
            call = ast.Expr(ast.Call(ast.Name(function, ast.Load()), [], []))
            result.append(ast.fix_missing_locations(ast.copy_location(call, statement)))
    return result + body[-1:]


def _calls(tree: ast.AST) -> list[str]:
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [getattr(called, "attr", None) or getattr(called, "id", "") for called in calls]


def _reads_files(statement: ast.stmt) -> bool:
    keywords = (node.arg for node in ast.walk(statement) if isinstance(node, ast.keyword))
    return "resume_from_checkpoint" in keywords or any(map(_READS.search, _calls(statement)))


def _calls_by_rank(statement: ast.stmt) -> str:
    """The names of the functions that it calls under a condition on the rank."""
    conditions = (node for node in ast.walk(statement) if isinstance(node, ast.If))
    return " ".join(
        name
        for condition in conditions
        if _RANK.search(ast.unparse(condition.test))
        for name in _calls(condition)
    )
