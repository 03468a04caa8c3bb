"""Tab completion of subcommands, flags, run names and variables."""

import re
import shlex
from typing import Any

from IPython.core import completer
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connecting import current_session
from nbcluster.client.flags import Flag
from nbcluster.client.run.all_runs import labels
from nbcluster.client.stored import finding
from nbcluster.launch.starting import KINDS
from nbcluster.notebook.magics.arguments import Parser, cell_parser
from nbcluster.notebook.magics.controls import SETTABLE
from nbcluster.notebook.magics.forking import FORKABLE
from nbcluster.notebook.magics.launching import KindParser
from nbcluster.notebook.magics.subcommands import SUBCOMMANDS, parser_of

_MAGIC_LINE = re.compile(r"\s*(?P<percents>%%?)cluster\s+(?P<before>(?:\S+\s+)*)(?P<typed>\S*)")


def install(shell: InteractiveShell) -> None:
    if hasattr(completer, "context_matcher"):
        matcher = completer.context_matcher(identifier="nbcluster", priority=100)(_match)
        shell.Completer.custom_matchers.append(matcher)
    else:
        # Before IPython 8.6.
        shell.Completer.magic_arg_matchers.append(lambda _: _match_words(shell.Completer))


def completions(text: str) -> tuple[str, list[str]]:
    """The end of `text` that is to be replaced, and what with."""
    if not (line := _MAGIC_LINE.fullmatch(text)):
        return "", []
    before, typed = line["before"].split(), line["typed"]
    if typed.startswith("--") and "=" in typed:
        name, _, typed = typed.partition("=")
        before.append(name)
    if line["percents"] == "%%":
        choices = _flag_choices(cell_parser(), before, typed)
    else:
        choices = _subcommand_choices(before, typed)
    if isinstance(choices, _Variables):
        given, _, typed = typed.rpartition(",")
        choices = [name for name in choices if name not in given.split(",")]
    return typed, [word for word in choices if word.startswith(typed)]


def _match(context: Any) -> Any:
    """With nothing to offer, it leaves the word to IPython, which knows paths."""
    typed, words = completions(context.text_until_cursor)
    if not words:
        return {"completions": []}
    found = [completer.SimpleCompletion(word, type="param") for word in words]
    return {"completions": found, "matched_fragment": typed, "suppress": True}


def _match_words(owner: Any) -> list[str]:
    typed, words = completions(text := owner.text_until_cursor)
    # IPython replaces its own idea of the word.
    start = len(text) - len(owner.splitter.split_line(text))
    return [(text.removesuffix(typed) + word)[start:] for word in words]


class _Variables(list[str]):
    """Choices of which one word may hold several, between commas."""


def _subcommand_choices(before: list[str], typed: str) -> list[str]:
    if not before:
        return list(SUBCOMMANDS)
    if before == ["start"]:
        return list(KINDS)
    if (name := before[0]) not in SUBCOMMANDS:
        return []
    parser = KindParser(before[1]) if name == "start" and before[1] in KINDS else parser_of(name)
    if typed.startswith("-") or _awaiting_value(parser, before, typed):
        return _flag_choices(parser, before, typed)
    if name == "pull":
        return _variables()
    takes_run = any("RUN" in str(flag.metavar) for flag in parser.declared.values())
    runs = _run_names(name) if takes_run else []
    if name in ("compare", "fork", "logs"):
        runs = list(dict.fromkeys([*runs, *_stored_names()]))
    if name == "compare":
        return [run for run in runs if run not in before]
    settable = [f"{key}=" for key in {"set": SETTABLE, "fork": FORKABLE}.get(name, ())]
    return settable + (runs if len(before) == 1 else [])


def _flag_choices(parser: Parser, before: list[str], typed: str) -> list[str]:
    flag = _awaiting_value(parser, before, typed)
    if flag is None:
        return [spelling for spelling in parser.spellings if spelling.startswith("--")]
    if flag in (parser.spellings.get("--input"), parser.spellings.get("--output")):
        return _variables()
    return _stored_names() if flag is parser.spellings.get("--resume") else list(flag.choices)


def _awaiting_value(parser: Parser, before: list[str], typed: str) -> Flag | None:
    """The flag whose value is being typed. Some take several."""
    last = next((word for word in reversed(before) if word.startswith("-")), "")
    flag = parser.spellings.get(last)
    if flag is None or flag.default is False or typed.startswith("-"):
        return None
    return flag if flag.many or before[-1] == last else None


def _variables() -> _Variables:
    shell = get_ipython()
    names = (name for name in shell.user_ns if name not in shell.user_ns_hidden) if shell else ()
    return _Variables(names)


def _stored_names() -> list[str]:
    names = (run.record.name for run in finding.in_notebooks_folder())
    return [shlex.quote(name) for name in dict.fromkeys(names)]


def _run_names(subcommand: str) -> list[str]:
    if (session := current_session()) is None:
        return []
    names = [run.name for run in session.runs]
    others = session.elsewhere(session.held_runs()) if subcommand in ("attach", "stop") else []
    if subcommand == "attach":
        names += [run.name for run in others if run.user == session.user]
    else:
        names += labels([run for run in others if not run.state.ended]).values()
    return [shlex.quote(name) for name in dict.fromkeys(names)]
