"""What the notebook can add to a cell's failure: a flag that would have sent what it missed."""

import re
import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nbcluster.protocol.spec import Failure, File
from nbcluster.shipping.paths import is_anchored


def with_hint(
    failure: Failure, written: list[File], namespace: dict[str, Any], folder: Path
) -> Failure:
    """Name the flag for a variable or file that exists here but was not sent."""
    missing, hint = failure.missing, ""
    if missing and failure.kind == "NameError" and missing in namespace:
        hint = f"The notebook has `{missing}`, but the cell does not name it: add `-i {missing}`."
    elif _lacks_rank_zeros_file(failure, written):
        hint = (
            "Rank 0 alone wrote it, and each rank has its own folder. Write it on every rank, read "
            "it in a later cell, or under PyTorch call `barrier()` in between."
        )
    elif missing and failure.kind != "NameError" and (folder / missing).exists():
        hint = f"The notebook has it, but it was not sent: add `--upload {shlex.quote(missing)}`."
        if is_anchored(missing):
            hint = "An absolute path is looked up on the worker. A relative one is sent from here."
    elif missing and failure.kind != "NameError" and not is_anchored(missing):
        hint = f"It is not in the notebook's folder, {folder}, either."
    return replace(failure, message=f"{failure.message}\n{hint}") if hint else failure


def _lacks_rank_zeros_file(failure: Failure, written: list[File]) -> bool:
    """By the message, since h5py, Keras and TensorFlow put the path nowhere else."""
    if 0 in failure.ranks or not re.search("(?i)no such file|not found", failure.message):
        return False
    names = (file.path for file in written if file.content and file.path in failure.message)
    return any(re.search(rf"\b{re.escape(name)}\b", failure.message) for name in names)
