"""`%cluster doctor`."""

from nbcluster.notebook.arguments import Parser


def parsers() -> dict[str, Parser]:
    return {}
