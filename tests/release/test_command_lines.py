"""Lines that 0.1.0 took, in a notebook and in a terminal, and what it read from them."""

import json
import re

import pytest
from click.testing import CliRunner
from IPython.core.error import UsageError

import nbcluster
from nbcluster import cli
from nbcluster.client.options import RunOptions
from nbcluster.launch.starting import launcher_of
from nbcluster.notebook.magics.arguments import cell_parser, split_words
from nbcluster.notebook.magics.launching import KindParser
from nbcluster.notebook.magics.subcommands import parser_of, run_subcommand
from tests.release import SURFACE

LAUNCHERS = SURFACE["launchers"]
# Subcommands since 0.1.0. Every later release must keep each working.
ADDED = {
    "stack": {},
    "stack r": {"run": "r"},
    "debug": {},
    "debug r --rank 1": {"run": "r", "rank": 1},
}


def subcommand(line):
    name, *words = split_words(line)
    return parser_of(name).parse_words(words)


def cell(line):
    return cell_parser().parse_words(split_words(line))


def plain(value):
    return json.loads(json.dumps(value, default=str))


def assert_reads(given, released):
    """Whatever the line does not name is left unset."""
    assert {name: given[name] for name in released} == released
    assert not any(given[name] for name in given.keys() - released.keys())


@pytest.mark.parametrize(("line", "released"), (SURFACE["subcommands"] | ADDED).items())
def test_a_subcommand(line, released):
    assert_reads(subcommand(line), released)


@pytest.mark.parametrize(("line", "released"), SURFACE["cell"].items())
def test_a_cells_flags_which_python_takes_too(line, released):
    assert_reads(cell(line), released)
    RunOptions.from_flags({name: released[name] for name in released.keys() - {"background"}})


def test_a_cells_defaults():
    options = RunOptions.from_flags({k: v for k, v in cell("").items() if k != "background"})
    released = SURFACE["cell_defaults"]
    assert {name: plain(getattr(options, name)) for name in released} == released


def test_a_flag_cannot_be_abbreviated_so_a_new_one_breaks_no_line():
    with pytest.raises(UsageError, match="there is no flag --back"):
        cell("--back")


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_a_launchers_spellings_and_defaults(kind):
    released = LAUNCHERS[kind]
    assert set(released["spellings"]) <= set(KindParser(kind).spellings)
    launcher = launcher_of(kind).from_flags(released["needed"])
    defaults = {name: plain(getattr(launcher, name)) for name in released["defaults"]}
    assert defaults == released["defaults"]


def as_words(flags):
    for name, value in flags.items():
        for each in value if isinstance(value, list) else [value]:
            yield from [] if name == "hosts" else [f"--{name.replace('_', '-')}"]
            yield from [] if each is True else [str(each)]


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_each_of_a_launchers_flags_works_alike_in_the_magic_and_in_python(kind, capsys):
    def nameless(text):
        return re.sub(r"nbcluster-[0-9a-f]{8}", "NAME", text).strip()

    for example in [{}, *LAUNCHERS[kind]["examples"]]:
        given = {name: __file__ if value == "FILE" else value for name, value in example.items()}
        flags = LAUNCHERS[kind]["needed"] | given
        run_subcommand(None, "start", [kind, *as_words(flags), "--dry-run"])
        from_python = nbcluster.start(kind, dry_run=True, **flags)
        assert nameless(capsys.readouterr().out) == nameless(from_python)


@pytest.mark.parametrize(("line", "released"), SURFACE["commands"].items())
def test_a_command(line, released):
    name, *words = line.split()
    given = cli.main.commands[name].make_context(name, words).params
    assert {key: plain(given[key]) for key in released} == released


@pytest.mark.parametrize(
    ("line", "status"),
    [("-h", 0), ("serve --help", 0), ("--version", 0), ("serve --port 70000", 2), ("join", 2)],
)
def test_a_commands_exit_status(line, status):
    assert CliRunner().invoke(cli.main, line.split()).exit_code == status
