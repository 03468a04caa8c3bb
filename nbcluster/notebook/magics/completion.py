"""Tab completion of subcommands, flags, run names and variables."""

import re
import shlex

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.getipython import get_ipython

from nbcluster.client.connecting import current_session
from nbcluster.client.flags import Flag
from nbcluster.client.run.all_runs import labels
from nbcluster.launch.starting import KINDS
from nbcluster.notebook.magics.arguments import Parser, cell_parser
from nbcluster.notebook.magics.controls import SETTABLE
from nbcluster.notebook.magics.launching import KindParser
from nbcluster.notebook.magics.subcommands import SUBCOMMANDS, parser_of

_MAGIC_LINE = re.compile(r"\s*(?P<percents>%%?)cluster\s+(?P<before>(?:\S+\s+)*)(?P<typed>\S*)")


@context_matcher(identifier="nbcluster", priority=100)
def cluster_matcher(context: CompletionContext) -> SimpleMatcherResult:
    """With nothing to offer, it leaves the word to IPython, which knows paths."""
    line = _MAGIC_LINE.fullmatch(context.text_until_cursor)
    if not line:
        return {"completions": []}
    before, typed = line["before"].split(), line["typed"]
    if line["percents"] == "%%":
        choices = _flag_choices(cell_parser(), before)
    else:
        choices = _subcommand_choices(before, typed)
    found = [SimpleCompletion(word, type="param") for word in choices if word.startswith(typed)]
    if not found:
        return {"completions": []}
    return {"completions": found, "matched_fragment": typed, "suppress": True}


def _subcommand_choices(before: list[str], typed: str) -> list[str]:
    if not before:
        return list(SUBCOMMANDS)
    if before == ["start"]:
        return list(KINDS)
    if (name := before[0]) not in SUBCOMMANDS:
        return []
    parser = KindParser(before[1]) if name == "start" and before[1] in KINDS else parser_of(name)
    if typed.startswith("-") or _awaiting_value(parser, before):
        return _flag_choices(parser, before)
    if name == "pull":
        return _variables()
    takes_run = any("RUN" in str(flag.metavar) for flag in parser.declared.values())
    runs = _run_names(name) if takes_run else []
    if name == "compare":
        return [run for run in runs if run not in before]
    settable = [f"{key}=" for key in SETTABLE] if name == "set" else []
    return settable + (runs if len(before) == 1 else [])


def _flag_choices(parser: Parser, before: list[str]) -> list[str]:
    if before and before[-1] in ("-i", "--input"):
        return _variables()
    if flag := _awaiting_value(parser, before):
        return list(flag.choices)
    return [spelling for spelling in parser.spellings if spelling.startswith("--")]


def _awaiting_value(parser: Parser, before: list[str]) -> Flag | None:
    flag = parser.spellings.get(before[-1]) if before else None
    return flag if flag and flag.default is not False else None


def _variables() -> list[str]:
    shell = get_ipython()
    return [name for name in shell.user_ns if name not in shell.user_ns_hidden] if shell else []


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
