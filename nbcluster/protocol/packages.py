"""The notebook's installed packages, as its workers hear of them."""

from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import Blob


class Package(Message, frozen=True):
    """One installed distribution."""

    name: str
    version: str
    # What it lets Python import. Under a namespace package, these are dotted.
    modules: list[str] = []
    requires: list[str] = []
    # The text of its entry_points.txt.
    entry_points: str = ""
    # The wheel tags of where its files work. None fit if they need the notebook's own libraries.
    tags: list[str] = []
    # A hash of what its installer recorded, which tells two builds of one version apart.
    record: str = ""
    # It came from an index, and not from a path or a URL.
    is_public: bool = True
    is_editable: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Catalog(Message, frozen=True):
    packages: dict[str, Package]
    # Equal for processes that see the very same installations.
    stamp: str


class Archive(Message, frozen=True):
    """A package's files, and the hash of their contents."""

    content: str
    blob: Blob
