"""The quick checks that run at connect."""

import sys
from importlib.metadata import version
from typing import Any

from nbcluster.protocol.errors import ClusterError


def check(client: Any) -> None:
    found = client.get_versions(packages=["nbcluster"])
    nodes = {"The scheduler": found["scheduler"]}
    nodes |= {f"The worker {address}": node for address, node in found["workers"].items()}
    python, ours = ".".join(map(str, sys.version_info[:2])), version("nbcluster")
    for label, node in nodes.items():
        packages = node["packages"]
        if not packages["python"].startswith(f"{python}."):
            theirs = ".".join(packages["python"].split(".")[:2])
            raise ClusterError(
                f"{label} runs Python {theirs}, but this notebook runs {python}. Code cannot "
                "travel between minor versions: use the same one on every machine."
            )
        if packages["nbcluster"] != ours:
            has = f"nbcluster {packages['nbcluster']}" if packages["nbcluster"] else "no nbcluster"
            raise ClusterError(f"{label} has {has}. Install nbcluster {ours} there and restart it.")
