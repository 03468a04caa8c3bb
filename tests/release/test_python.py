"""The Python API and the settings."""

import ast
import inspect
from contextlib import AbstractContextManager
from importlib.resources import files

import dask.config
import pytest
import yaml

import nbcluster
from nbcluster.protocol.events import State
from tests.release import SURFACE

# Public names since 0.1.0, as "load" or "Run.fork". Every later release must keep each working.
ADDED = {
    *("Run.wait", "Run.fork", "load", "StoredRun"),
    *(f"StoredRun.{name}" for name in ("name", "state", "epoch", "scalars", "logs", "checkpoint")),
}

MEMBERS = {
    f"{owner}.{name}": kind
    for owner, members in SURFACE["classes"].items()
    for name, kind in members.items()
}
SIGNATURES = SURFACE["functions"] | {k: v for k, v in MEMBERS.items() if v != "property"}


def find(path):
    owner, _, name = path.rpartition(".")
    return getattr(getattr(nbcluster, owner) if owner else nbcluster, name)


def test_every_name_is_still_there():
    assert set(SURFACE["names"]) <= set(nbcluster.__all__) == set(dir(nbcluster))
    assert callable(nbcluster.load_ipython_extension)
    for path in MEMBERS.keys() - SIGNATURES.keys():
        assert isinstance(find(path), property), path


def test_no_name_becomes_public_by_accident():
    public = set(nbcluster.__all__)
    for name in nbcluster.__all__:
        if isinstance(kind := find(name), type):
            inherited = dir(Exception) if issubclass(kind, Exception) else []
            ours = [each for each in kind.__mro__ if each.__module__.startswith("nbcluster")]
            # Those that any of its methods gives to an instance.
            assigned = {attribute for each in ours for attribute in assigned_to_self(each)}
            members = {*dir(kind), *assigned} - set(inherited)
            public |= {f"{name}.{member}" for member in members if not member.startswith("_")}
    assert public - {*SURFACE["names"], *MEMBERS} == ADDED


def assigned_to_self(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(ast.Name("self"), attribute, ast.Store()):
                yield attribute


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_call_that_worked_still_does(path):
    parameters = [p for p in inspect.signature(find(path)).parameters.values() if p.name != "self"]
    released = [text for text in SIGNATURES[path] if not text.startswith("**")]
    kept, added = parameters[: len(released)], parameters[len(released) :]
    assert [str(p.replace(annotation=p.empty)) for p in kept] == released
    assert all(p.kind is p.POSITIONAL_OR_KEYWORD for p in kept)
    assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in added)
    if released != SIGNATURES[path]:
        assert added[-1].kind is added[-1].VAR_KEYWORD


def test_a_cluster_is_a_context_manager():
    assert issubclass(nbcluster.Cluster, AbstractContextManager)


@pytest.mark.parametrize(("name", "bases"), SURFACE["errors"].items())
def test_an_error_is_caught_by_the_same_clauses(name, bases):
    assert set(bases) <= {base.__name__ for base in find(name).__mro__}


@pytest.mark.parametrize(("text", "has_ended"), SURFACE["states"].items())
def test_a_state_is_its_text(text, has_ended):
    state = State(text)
    assert (state, str(state), repr(state), state.ended) == (text, text, repr(text), has_ended)


def test_every_setting_has_its_default():
    defaults = yaml.safe_load(files("nbcluster").joinpath("nbcluster.yaml").read_text())
    today = {key: dask.config.get(key, config=defaults) for key in SURFACE["settings"]}
    assert today == SURFACE["settings"]
