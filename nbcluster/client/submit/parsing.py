"""A cell as Python, checked before anything is sent."""

import ast
import traceback

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.functions import register_source
from nbcluster.shipping.reads import to_python


def parse_cell(source: str, filename: str) -> tuple[str, ast.Module]:
    try:
        register_source(filename, python := to_python(source))
        tree = ast.parse(python, filename)
        # Some errors, such as `return` outside a function, show only on compiling.
        compile(tree, filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = "".join(traceback.format_exception_only(error)).rstrip()
        raise ClusterError(f"The cell was not sent.\n{where}") from None
    return python, tree
