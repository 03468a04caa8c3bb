"""Reading a sweep's flags, and writing a trial's values into the cell. No cluster."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

from nbcluster.client.options import RunOptions
from nbcluster.client.sweep import definition
from nbcluster.client.sweep.binding import CellTemplate
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.values import Range, read_space
from nbcluster.notebook.magics.sweep_line import take_sweeps
from nbcluster.protocol.errors import ClusterError


def define(cell, flags):
    return Definition(cell, RunOptions.from_flags(flags))


def typed(line):
    return read_space(take_sweeps(line)[1])


@pytest.mark.parametrize(
    ("values", "read"),
    [
        ("1e-3,1e-2", [0.001, 0.01]),
        ("-1, -2 , 3,", [-1, -2, 3]),
        ("relu,tanh", ["relu", "tanh"]),
        ("True,None,auto", [True, None, "auto"]),
        ("'1',\"2\",3", ["1", "2", 3]),
        ("\u201ca b\u201d,\u2018c\u2019", ["a b", "c"]),
        ("'it\\'s',no", ["it's", "no"]),
        ("'a, b',it's,''", ["a, b", "it's", ""]),
        ("(32, 32), (64,),()", [(32, 32), (64,), ()]),
        ("['a', 'b'],['c,)']", [["a", "b"], ["c,)"]]),
        ("{'a': 1},{'a': 2}", [{"a": 1}, {"a": 2}]),
        ("[1, 2],", [[1, 2]]),
        ("data/a.csv,gs://b/c.csv", ["data/a.csv", "gs://b/c.csv"]),
        ("#fff,1#2", ["#fff", "1#2"]),
        ("2**8,os.name", ["2**8", "os.name"]),
        ("'1:5',x", ["1:5", "x"]),
        ("log:1e-4:1e-1", Range(1e-4, 0.1, log=True)),
        ("16 : 128", Range(16, 128, log=False)),
    ],
)
def test_values_as_people_type_them(values, read):
    assert repr(typed(f"--sweep x={values} --name a")) == repr({"x": read})


@pytest.mark.parametrize(
    "line",
    [
        "-n 2 --sweep a=1,2 --sweep b=x,y --name 'p --sweep q'",
        "-n 2 --sweep=a=1,2 --name 'p --sweep q' \u2014sweep b = x, y",
        "--sweep 'a=1, 2' -n 2 -sweep \"b=x,y\" --name 'p --sweep q'",
        "--sweep a=1,2 b=x,y -n 2 --name 'p --sweep q' # --sweep c=1,2",
        "--sweep a=1,2, b=x,y, -n 2 --name 'p --sweep q'",
    ],
)
def test_the_rest_of_the_line_is_left_alone(line):
    rest, sweeps = take_sweeps(line)
    assert read_space(sweeps) == {"a": [1, 2], "b": ["x", "y"]}
    assert " ".join(rest.partition("#")[0].split()) == "-n 2 --name 'p --sweep q'"


_scalars = st.none() | st.booleans() | st.integers() | st.text(st.characters(codec="ascii"))
_literals = st.recursive(
    _scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(_scalars, inner),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(_literals, min_size=2, max_size=4, unique_by=repr))
def test_any_literal_goes_from_the_line_to_the_cell(values):
    [read] = typed(f"--sweep x={', '.join(map(repr, values))} -n 1").values()
    for value, expected in zip(read, values, strict=True):
        exec(CellTemplate("x = 0\ny = x", ["x"]).fill({"x": value}), names := {})
        assert repr(names["y"]) == repr(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sweep", "needs NAME=V1,V2"),
        ("--sweep --trials 3", "needs NAME=V1,V2"),
        ("--sweep lr", "takes NAME=V1,V2"),
        ("--sweep lr=", "missing"),
        ("--sweep lr=1,,2", "missing"),
        ("--sweep lr=1 2", "commas"),
        ("--sweep 'lr=1 2'", "lr=1,2"),
        ("--sweep learning-rate=1,2", "variable's name"),
        ("--sweep lambda=1,2", "variable's name"),
        ("--sweep sweep=1,2", "cannot be swept"),
        ("--sweep lr=1,2 --sweep lr=3", "swept twice"),
        ("--sweep lr=1e-3,0.001", "0.001 twice"),
        ("--sweep lr=[1,2]", "single value"),
        ("--sweep lr='1,2'", "single value"),
        ("--sweep lr=(1,2", "bracket is not closed"),
        ("--sweep lr='a,b", "quote is not closed"),
        ("--sweep lr=[a,b],[c]", "never evaluates"),
        ("--sweep lr=range(3)", "never evaluates"),
        ("--sweep lr=$rates", "never evaluates"),
        ("--sweep lr={rates}", "never evaluates"),
        ("--sweep lr=1e999,1", "finite"),
        ("--sweep lr=log:0:1", "above 0"),
        ("--sweep lr=log:1", "not a range"),
        ("--sweep lr=1:9:2", "not a range"),
        ("--sweep lr=5:1", "below the second"),
        ("--sweep lr=0:1", "0.0:1.0"),
        ("--sweep lr=1:5,7", "mixes a range"),
    ],
)
def test_doubtful_values_are_refused_with_the_cause(line, message):
    with pytest.raises((ClusterError, UsageError), match=re.escape(message)):
        typed(line)


def test_python_gives_lists_of_any_kind():
    space = read_space({"a": np.array([0.5, 2.0]), "b": range(2), "c": "log:1:8"})
    assert repr(space) == repr({"a": [0.5, 2.0], "b": [0, 1], "c": Range(1, 8, log=True)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"trials": 3}, "at least one --sweep"),
        ({"metric": "loss"}, "at least one --sweep"),
        ({"sweep": []}, "at least one --sweep"),
        ({"sweep": "a=1:9"}, "add --trials"),
        ({"sweep": "a=1:9", "trials": 0}, "from 1 to 500"),
        ({"sweep": "a=1:9", "trials": 501}, "from 1 to 500"),
        ({"sweep": {name: range(10) for name in "abcdefghij"}}, "10,000,000,000 combinations"),
        ({"sweep": {"a": range(10**12)}}, "1 to 500 values"),
        ({"sweep": {"a": 3}}, "as a list"),
        ({"sweep": {"a": [len, abs]}}, "keys of a dict"),
        ({"sweep": {"a": [math.nan]}}, "finite"),
        ({"sweep": "a=1,2", "step": True}, "--step"),
        ({"sweep": "a=1,2", "metric": "score"}, "min:score or max:score"),
        ({"sweep": "a=1,2", "metric": "best:loss"}, "min:NAME or max:NAME"),
        ({"sweep": "a=1,2", "seeds": 1}, "Did you mean seed"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ClusterError, match=message):
        define("print(a)", flags)


def test_a_search_without_optuna_gives_the_fix(monkeypatch):
    monkeypatch.setattr(definition, "find_spec", lambda name: None)
    with pytest.raises(ClusterError, match="pip install optuna"):
        define("print(a)", {"sweep": "a=1:9", "trials": 3})


@pytest.mark.parametrize(
    ("cell", "values", "doubted"),
    [
        ("a", "1e-3,le-2", "'le-2'"),
        ("a = 8", "2**4,2**5", "'2**4', '2**5'"),
        ("a", "true,false", "'true', 'false'"),
        ("a", "YES,No", "'YES', 'No'"),
        ("a", "1e-3;1e-2", "'1e-3;1e-2'"),
        ("a", "10^-3,10**-2", "'10^-3', '10**-2'"),
        ("a", "16-256", "'16-256'"),
        ("a", "3x3,5x5,b0", None),
        ("a = 'relu'", "elu,tanh,None", None),
    ],
)
def test_text_that_may_be_a_slip_is_pointed_out(cell, values, doubted):
    notices = define(cell, {"sweep": f"a={values}"}).notices
    assert [notice.rpartition(" for ")[2] for notice in notices] == [f"{doubted}."] * bool(doubted)


@pytest.mark.parametrize(
    ("given", "key", "maximize"),
    [
        ("val_loss", "validation/epoch_loss", False),
        ("loss", "train/epoch_loss", False),
        ("val_accuracy", "validation/epoch_accuracy", True),
        ("min:val_accuracy", "validation/epoch_accuracy", False),
        ("train/batch_loss", "train/batch_loss", False),
        ("MAX: score", "own/score", True),
        ("min:epoch_loss", None, False),
    ],
)
def test_a_metric_is_found_by_any_of_its_names(given, key, maximize):
    keys = ["train/batch_loss", "train/epoch_loss", "validation/epoch_loss", "own/score"]
    metric = Metric.read(given)
    assert (metric.key_in([*keys, "validation/epoch_accuracy"]), metric.maximize) == (key, maximize)


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        ("val_loss", ["val/loss", "train/loss"]),
        ("val_loss", ["exp/Loss/validation", "exp/Loss/train"]),
        ("loss", ["exp/Loss/train", "exp/Loss/valid"]),
        ("recall_5", ["recall_5", "recall_10"]),
        ("val_auc", ["validation/epoch_auc_1", "train/epoch_auc_1"]),
        ("auc", ["train/epoch_auc_2", "validation/epoch_auc_2", "train/batch_auc_2"]),
    ],
)
def test_a_metric_is_found_as_people_and_keras_tag_it(given, keys):
    metric = Metric.read(given)
    assert (metric.key_in(keys), metric.key_in(keys[1:])) == (keys[0], None)


@pytest.mark.parametrize(
    "cell",
    [
        "\nseen = lr",
        "seen = lr",
        "# A comment\nlr = 1  # and another\nseen = lr",
        "\nname = 'é'; lr: float = -1e-3; seen = lr",
        "\nlr = [\n  1,\n  2,\n]\nseen = lr",
        "\nlr = (\n  1\n)\nseen = lr",
        "\nseen = lr\nlr = 1",
        "\nlr = 1\r\nseen = lr\r",
        "\n    lr = 1\n    seen = lr",
        '"""Words."""\nfrom __future__ import annotations\nseen = lr',
        "\ndef f(lr=2):\n    lr += 1\nclass C:\n    lr = 3\n[lr for lr in 'ab']\nseen = lr",
        "\ntext = '''\nlr = 1\n'''\nseen = lr if text == '\\nlr = 1\\n' else 0",
    ],
)
def test_the_name_has_the_trials_value_throughout_and_lines_stay_put(cell):
    cell += "\nimport sys; line = sys._getframe().f_lineno".replace(
        "\n", "\n    " if cell.startswith("\n ") else "\n"
    )
    filled = CellTemplate(cell, ["lr"]).fill({"lr": ("a'\n", 0.5)})
    exec(filled, names := {})
    assert names["seen"] == names["lr"] == ("a'\n", 0.5)
    assert names["line"] == len(cell.splitlines())


def test_a_cell_may_begin_with_a_block():
    exec(CellTemplate("for _ in 'a':\n    seen = lr", ["lr"]).fill({"lr": 2}), names := {})
    assert names["seen"] == 2


@pytest.mark.parametrize(
    "line",
    [
        "lr = 2",
        "lr *= 0.1",
        "lr = base / 10",
        "lr, units = 1, 2",
        "rate = lr = 1",
        "for lr in rates: pass",
        "if fast: lr = 1",
        "with f() as lr: pass",
        "import math as lr",
        "def lr(): pass",
        "del lr",
        "print(lr := 3)",
        "[lr := n for n in 'ab']",
        "def f(): global lr; lr = 2",
        "%time lr = 2",
        "lr = !echo 1",
    ],
)
def test_any_other_binding_is_refused(line):
    where = "inside a magic" if line[0] == "%" else "on line 3"
    with pytest.raises(ClusterError, match=f"binds `lr` {where}"):
        CellTemplate(f"\nlr = 1\n{line}", ["lr"])
