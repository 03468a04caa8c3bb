"""Tab completion of subcommands, flags, run names and variables."""

import re
import shlex
from typing import get_args

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.getipython import get_ipython

from nbcluster.client.connecting import current
from nbcluster.client.run.all_runs import labels
from nbcluster.launch.launcher import KINDS
from nbcluster.notebook.magics.arguments import Parser, cell_parser
from nbcluster.notebook.magics.launching import kind_parser
from nbcluster.notebook.magics.subcommands import all_parsers, runs_elsewhere
from nbcluster.protocol.spec import StrategyName

_MAGIC_LINE = re.compile(r"\s*(?P<percents>%%?)cluster\s+(?P<before>(?:\S+\s+)*)(?P<typed>\S*)")
_VALUES = {"--strategy": get_args(StrategyName), "--compress": ("fp16",)}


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
    parsers = all_parsers()
    if not before:
        return list(parsers)
    if not (parser := parsers.get(before[0])):
        return []
    if before == ["start"]:
        return list(KINDS)
    if before[0] == "start" and before[1] in KINDS:
        parser = kind_parser(before[1])
    if typed.startswith("-") or _awaits_value(parser, before):
        return _flag_choices(parser, before)
    if before[0] == "pull":
        return _variables()
    runs = _run_names(before[0]) if parser.takes_run else []
    if before[0] == "compare":
        return [name for name in runs if name not in before]
    settings = ["epochs=", "learning_rate="] if before[0] == "set" else []
    return settings + (runs if len(before) == 1 else [])


def _flag_choices(parser: Parser, before: list[str]) -> list[str]:
    if before and before[-1] in ("-i", "--input"):
        return _variables()
    if _awaits_value(parser, before):
        return list(_VALUES.get(before[-1], ()))
    return [flag for flag in parser.flags if flag.startswith("--")]


def _awaits_value(parser: Parser, before: list[str]) -> bool:
    action = parser.action_of(before[-1]) if before else None
    return action is not None and action.nargs != 0


def _variables() -> list[str]:
    shell = get_ipython()
    return [name for name in shell.user_ns if name not in shell.user_ns_hidden] if shell else []


def _run_names(subcommand: str) -> list[str]:
    if (cluster := current()) is None:
        return []
    names = [run.name for run in cluster.runs()]
    if subcommand == "attach":
        names += [run.name for run in runs_elsewhere(cluster) if run.user == cluster._user]
    elif subcommand == "stop":
        names += labels([run for run in runs_elsewhere(cluster) if not run.state.ended]).values()
    return [shlex.quote(name) for name in dict.fromkeys(names)]
