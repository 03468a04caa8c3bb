"""Which names a cell takes from the notebook."""

import ast

import pytest

from nbcluster.shipping.reads import CellReads, to_python


@pytest.mark.parametrize(
    ("cell", "reads"),
    [
        ("a = b; a.c", "b"),
        ("a = a + 1; b += 1; del c", "a b c"),
        ("if c:\n a = b = 1\nelse:\n b = 2\na, b", "a c"),
        ("for i in items:\n total = i\ntotal", "items total"),
        ("def f(x=d):\n return x + late + outer\nlate = 1\nf()", "d outer"),
        ("def unused():\n return secret", ""),
        ("class A(Base):\n k = 1\n j = k + m", "Base m"),
        ("[x * y for x in xs]; lambda z: z + w", "w xs y"),
        ("import a.b, c as d\nwith e as f: a, d, f", "e"),
        ("try:\n a = 1\nexcept E as error:\n a = error\na", "E"),
        ("%time a = b\na", "b"),
        ("%timeit -n 3 f(x)", "f x"),
        ("!ls {folder} $name", "folder name"),
    ],
)
def test_a_cell_reads_only_what_it_has_not_assigned(cell, reads):
    names = CellReads(ast.parse(to_python(cell))).names
    assert sorted(names.keys() - {"get_ipython", "__name__"}) == reads.split()
