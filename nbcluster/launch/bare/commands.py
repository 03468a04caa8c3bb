"""The commands that find a fitting Python on a machine, or else run the bundle to make one."""

import base64
import shlex
from importlib import metadata

from nbcluster.launch.bare.bundle import PYTHON

# What a host prints when it wants the bundle, as one line of its input.
WANTED = "nbcluster awaits its bundle"
VARIABLE = "NBCLUSTER_BUNDLE_"
STOCK_IMAGE = f"python:{PYTHON}-slim"
# For a dry run, and for a wait.
SHOWN = {f"{VARIABLE}00": "(what builds an environment, if the image has no fitting nbcluster)"}
BUILDING = "each worker installs the notebook's packages"
# Linux allows a variable 128 KiB.
_PART_CHARACTERS = 100_000
_RUN_IT = (
    "import base64, os, runpy, sys, tempfile; {}; "
    'file = tempfile.NamedTemporaryFile(suffix=".zip"); file.write(base64.b64decode(text)); '
    'file.flush(); runpy.run_path(file.name, run_name="__main__")'
)
_FROM_INPUT = f'print("\\n{WANTED}", flush=True); text = sys.stdin.readline().strip() or sys.exit()'
_FROM_VARIABLES = (
    f'text = "".join(map(os.environ.pop, sorted(n for n in os.environ if "{VARIABLE}" in n)))'
)


def find_python(
    given: str | None, notebooks: str | None, key: str, bundle: str | None
) -> list[str]:
    """Lines for `sh`, which may be joined into one, that set $python. With no `bundle` file, they
    ask for one."""
    ours = metadata.version("nbcluster")
    fits = (
        "import sys, importlib.metadata as m; "
        f'assert sys.version.startswith("{PYTHON}.") and m.version("nbcluster") == "{ours}"'
    )
    names = [given] if given else [f"python{PYTHON}", "python3", "python"]
    tried = [given] if given else [*filter(None, [notebooks]), *names]
    build = [bundle, "file"] if bundle else ["-c", _RUN_IT.format(_FROM_INPUT), "ssh"]
    return [
        "python=;",
        f"for each in {shlex.join(tried)}; do",
        f'  "$each" -P -c {shlex.quote(fits)} </dev/null 2>/dev/null && python=$each && break;',
        "done;",
        'if [ -z "$python" ]; then',
        f'  for each in {shlex.join(names)}; do command -v "$each" >/dev/null && break; done;',
        # Machines of several kinds may share a home.
        '  kind=$({ uname -m; command -v "$each"; command -v nvidia-smi;',
        "    cat /etc/os-release; } 2>&1 | cksum);",
        f'  built="$HOME/.cache/nbcluster/environments/{key}-${{kind%% *}}";',
        '  python="$built/bin/python";',
        '  if [ -e "$built/ready" ] && [ -x "$python" ]; then touch "$built/ready"; else',
        f'    "$each" {shlex.join(build)} "$built" || exit;',
        "  fi;",
        "fi;",
    ]


def in_container(role: str, *arguments: object) -> list[str]:
    """It takes the bundle from the variables of `as_variables`."""
    return [
        "python",
        "-c",
        _RUN_IT.format(_FROM_VARIABLES),
        "container",
        role,
        *map(str, arguments),
    ]


def as_line(bundle: bytes) -> str:
    return f"{base64.b64encode(bundle).decode()}\n"


def as_variables(bundle: bytes) -> dict[str, str]:
    text = base64.b64encode(bundle).decode()
    starts = enumerate(range(0, len(text), _PART_CHARACTERS))
    return {f"{VARIABLE}{number:02}": text[at : at + _PART_CHARACTERS] for number, at in starts}
