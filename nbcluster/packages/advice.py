"""What to tell the user of a package that arrived, but does not load."""

import re
import socket

_NO_LIBRARY = re.compile(
    r"(\S+): cannot open shared object file|Library not loaded: (\S+)|version `(\w+_[\d.]+)' not"
)


def missing_library(text: str, package: str) -> str:
    """Nothing, unless `text` is the system's complaint about a library."""
    if not (found := _NO_LIBRARY.search(text)):
        return ""
    library = next(filter(None, found.groups()))
    return (
        f"\nThe worker on {socket.gethostname()} lacks the system library {library}, which "
        f"{package} needs. System libraries do not travel: install it there or in the image, with "
        "the system's package manager, or use a build of the package that does not need it."
    )
