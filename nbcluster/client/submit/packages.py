"""Sending the notebook's packages to workers that lack them: ahead of a run, or when one asks."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from dask.utils import format_bytes

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.cluster.transfer import OnProgress, unshown
from nbcluster.packages import archives, environment
from nbcluster.packages.environment import Environment
from nbcluster.packages.requirements import is_framework
from nbcluster.protocol.blobs import Span, blob_of, blob_of_file, read_span
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.packages import Archive, Catalog, Package
from nbcluster.protocol.spec import Blob, Needs, RunSpec

_SIGN_SECONDS = 1
# Packages that are sent in mid-run get a word from this size on.
_WORTH_A_WORD = 2**26
_MOST_NAMED = 3


class PackageSender:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        # By name: the installation, and the hash of its contents.
        self._contents: dict[str, tuple[Package, str]] = {}
        # The latest question to the workers, and their answer.
        self._lacking: tuple[object, list[str]] = (None, [])
        self._catalog: tuple[Environment | None, bytes] = (None, b"")
        # The first cell should not have to wait for it.
        threading.Thread(target=lambda: environment.current().catalog, daemon=True).start()

    def send_ahead(
        self,
        packages: Collection[str],
        with_files: Collection[str],
        workers: Collection[str],
        on_progress: OnProgress | None,
    ) -> Needs | None:
        if not settings.switch("ship.packages"):
            return None
        here = environment.current()
        if self._catalog[0] is not here:
            self._catalog = here, encode(here.catalog)
        data = self._catalog[1]
        catalog, names, files = blob_of(data), sorted(packages), sorted(with_files)
        self._connection.upload([catalog], partial(_read, data), None, "catalog")
        if (question := (catalog, names, files, sorted(workers))) != self._lacking[0]:
            self._lacking = question, self._connection.lacking(Needs(catalog, names, {}, files))
        with self._sending:
            try:
                self._send("", here, self._lacking[1], on_progress or unshown)
                # Hashed again if editable, so that a trainer with an earlier state is replaced.
                known = {
                    name: self._content(here, name, unshown)
                    for name, (package, _) in list(self._contents.items())
                    if package == here.catalog.packages.get(name) and name not in with_files
                }
            except OSError as error:
                raise ClusterError(
                    f"A package could not be packed for the workers: {error}"
                ) from None
        return Needs(catalog, names, known, files)

    def supply(self, spec: RunSpec, names: list[str], say: Callable[[str], None]) -> None:
        """For a worker that waits. It returns at once."""
        threading.Thread(target=self._supply, args=[spec, names, say], daemon=True).start()

    def _supply(self, spec: RunSpec, names: list[str], say: Callable[[str], None]) -> None:
        shown, signed = 0, 0.0

        def on_progress(sent: int, total: int, what: str = "") -> None:
            nonlocal shown, signed
            if time.monotonic() - signed > _SIGN_SECONDS:
                signed = time.monotonic()
                self._connection.offer(spec.id, {}, [], {})
            if total > _WORTH_A_WORD and what.startswith("Sending") and 4 * sent // total > shown:
                shown = 4 * sent // total
                say(f"{what}: {format_bytes(sent)} of {format_bytes(total)}, packed.")

        with contextlib.suppress(ClusterError):
            try:
                here = environment.current()
                # A kernel that attaches hears of all that was ever wanted.
                if not (wanted := self._connection.wanted(spec.id, names)):
                    return
                _require_same(self._catalog_of(spec), here, wanted)
                for name in wanted:
                    _announce(here, name, say)
                while not self._sending.acquire(timeout=_SIGN_SECONDS):
                    on_progress(0, 0)
                try:
                    self._send(spec.id, here, wanted, on_progress)
                finally:
                    self._sending.release()
            except (ClusterError, OSError) as error:
                self._connection.offer(
                    spec.id, {}, [], dict.fromkeys(names, str(error).rstrip("."))
                )

    def _catalog_of(self, spec: RunSpec) -> Catalog:
        assert spec.needs
        data = bytearray()
        self._connection.download([spec.needs.catalog], lambda spans, part: data.extend(part))
        catalog: Catalog = decode(bytes(data), Catalog)
        return catalog

    def _send(self, run: str, here: Environment, names: list[str], on_progress: OnProgress) -> None:
        """Only what the cluster lacks is packed. `run` is the one that waits, if any."""
        if not names:
            return
        contents = {name: self._content(here, name, on_progress) for name in names}
        unarchived = self._connection.unarchived(list(contents.values()))
        files = {n: here.installations[n].files() for n in names if contents[n] in unarchived}
        listed = ", ".join([*files][:_MOST_NAMED])
        listed += f" and {len(files) - _MOST_NAMED} more" * (len(files) > _MOST_NAMED)
        counter = _counter(
            sum(map(archives.size_of, files.values())), f"Packing {listed}", on_progress
        )
        with tempfile.TemporaryDirectory(dir=settings.scratch_folder()) as folder:
            paths: dict[Blob, Path] = {}
            made = []
            for name, its_files in files.items():
                archives.pack(its_files, path := Path(folder, contents[name]), counter)
                paths[blob := blob_of_file(path)] = path
                made.append(Archive(contents[name], blob))
            if made:
                self._connection.upload(
                    list(paths),
                    lambda spans: b"".join(read_span(paths[span.blob], span) for span in spans),
                    lambda sent, total, what="": on_progress(sent, total, f"Sending {listed}"),
                    "packages",
                )
        if made or run:
            self._connection.offer(run, contents, made, {})

    def _content(self, here: Environment, name: str, on_progress: OnProgress) -> str:
        installation = here.installations[name]
        package = installation.package
        if package.is_editable or self._contents.get(name, [None])[0] != package:
            files = installation.files()
            if (size := archives.size_of(files)) > (limit := settings.size("ship.limit")):
                raise ClusterError(
                    f"The package {package} is {format_bytes(size)}, over the limit of "
                    f"{format_bytes(limit)}. Install it on the workers, or raise the Dask setting "
                    "nbcluster.ship.limit."
                )
            counter = _counter(size, f"Reading {name}", on_progress)
            self._contents[name] = package, archives.content_hash(files, counter)
        return self._contents[name][1]


def _read(data: bytes, spans: list[Span]) -> bytes:
    return b"".join(data[span.offset : span.offset + span.length] for span in spans)


def _counter(total: int, what: str, on_progress: OnProgress) -> archives.OnBytes:
    done = 0

    def count(more: int) -> None:
        nonlocal done
        on_progress(done := done + more, total, what)

    return count


def _require_same(theirs: Catalog, here: Environment, names: list[str]) -> None:
    if any(theirs.packages[name] != here.catalog.packages.get(name) for name in names):
        raise ClusterError("the notebook no longer has the version that the run began with")


def _announce(here: Environment, name: str, say: Callable[[str], None]) -> None:
    installation = here.installations[name]
    size = archives.size_of(installation.files())
    if is_framework(name) or size > _WORTH_A_WORD:
        why = "could not get it from an index" if is_framework(name) else "lacks it"
        say(
            f"Sending {installation.package} ({format_bytes(size)}) from this notebook, once, "
            f"since a worker {why}. If the link is too slow, interrupt twice and install it there."
        )
