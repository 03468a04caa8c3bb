"""Running uv against the package index that this machine is set up for.

This file also travels as source to bare machines, where any Python from 3.8 on may run it.
"""

from __future__ import annotations

import ast
import os
import re
import subprocess
import sys

# uv reads none of pip's settings, which is where most sites name their index.
_FROM_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "HTTPS_PROXY",
}
# pip's own order, from the least binding.
_SECTIONS = ("global", "install", ":env:")
PIP_SECONDS = 60


def uv_settings(environment: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Options for `uv pip install`, and its environment. What is set for uv itself wins."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    listing = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PIP_SECONDS, check=False
    )
    lines = (line.partition("=") for line in listing.stdout.splitlines())
    found = {key: ast.literal_eval(value) for key, _, value in lines}
    pip = {
        key.partition(".")[2]: value
        for section in _SECTIONS
        for key, value in found.items()
        if key.startswith(f"{section}.")
    }
    variables = {}
    for key, name in _FROM_PIP.items():
        # pip passes over a folder that is not there.
        words = [word for word in pip.get(key, "").split() if not _is_absent_folder(key, word)]
        if words:
            variables[name] = ("," if key == "find-links" else " ").join(words)
    # pip takes a version from whichever index has it, and uses the system's certificates.
    variables.update(UV_INDEX_STRATEGY="unsafe-first-match", UV_SYSTEM_CERTS="1")
    is_offline = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return ["--color=never", *["--no-index"] * is_offline], {**variables, **environment}


def _is_absent_folder(key: str, word: str) -> bool:
    path = re.sub("^file://", "", word)
    return key.endswith(("links", "url")) and "://" not in path and not os.path.exists(path)  # noqa: PTH110
