"""Taking each `--sweep` out of a `%%cluster` line, just as it was typed.

IPython would evaluate the braces of a dict, and a shell would strip the quotes from text.
"""

import re

from IPython.core.error import UsageError

from nbcluster.client.sweep.values import outermost
from nbcluster.notebook.magics.arguments import TYPOGRAPHY, split_words

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_FLAG = re.compile(r"--?sweep(=|\s+|$)")
_NEXT_FLAG = re.compile(r"--?[A-Za-z]|#(\s|$)|$")
_ANOTHER = re.compile(r"""["']?\w+\s*=""")


def take_sweeps(line: str) -> tuple[str, list[str]]:
    """The rest of the line, and each NAME=VALUES."""
    left, kept, sweeps = line.translate(TYPOGRAPHY), "", []
    while (word := _WORD.search(left)) and not word[0].startswith("#"):
        if not (flag := _FLAG.match(left, word.start())):
            kept, left = kept + left[: word.end()], left[word.end() :]
            continue
        kept, left = f"{kept} ", left[flag.end() :]
        while True:
            sweep, left = _take_one(left)
            sweeps.append(sweep)
            if _NEXT_FLAG.match(left) or left.startswith("#"):
                break
            if not _ANOTHER.match(left):
                raise UsageError(
                    f"--sweep {sweep} is followed by {left.split()[0]!r}. Separate values with "
                    "commas, and put text that has spaces in quotes."
                )
    return kept + left, sweeps


def _take_one(text: str) -> tuple[str, str]:
    if _NEXT_FLAG.match(text) or not (word := _WORD.match(text)):
        raise UsageError("--sweep needs NAME=V1,V2, such as --sweep lr=1e-3,1e-2")
    if text[0] in "'\"":
        # Quoted whole, as for a shell.
        return "".join(split_words(word[0])), text[word.end() :].lstrip()
    for position, character in outermost(text):
        if character.isspace():
            before, after = text[:position].rstrip(), text[position:].lstrip()
            is_joined = before[-1] in ",=:" or after[:1] in (",", "=", ":")
            is_another = before[-1] == "," and re.match(r"\w+\s*=", after)
            if not is_joined or is_another or _NEXT_FLAG.match(after):
                return before, after
    return text, ""
