"""How the tables of Hugging Face's `datasets` travel."""

import sys
from typing import Any

from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, constant


def kind_of_type(cls: type) -> Kind | None:
    is_mapped = (cls.__module__, cls.__name__) == ("datasets.table", "MemoryMappedTable")
    return constant(_reduce_mapped) if is_mapped else None


def _reduce_mapped(table: Any) -> Reduction:
    """By itself it is pickled as the path of a file that the other machine lacks. Its buffers
    travel from the map without a copy, and large ones are mapped again where they arrive."""
    return sys.modules["datasets.table"].InMemoryTable, (table.table,)
