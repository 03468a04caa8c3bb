"""Leaving out what TensorFlow says at every start, such lines of PyTorch's and JAX's, and no more.

TensorFlow's TF_CPP_MIN_LOG_LEVEL cannot do that: some of these lines have the level of real errors.
"""

import os
import re

from nbcluster import nvidia

# Abseil's form, and that of TensorFlow's older logger.
_HEAD = r"(?:[IWE]\d{4} [\d:.]+ +\d+|\d{4}-\d\d-\d\d [\d:.]+: [IWE]) \S+:\d+\] "
_BANNER = "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR"
_HINT = "To enable the following instructions: "
# What follows an error, to say where in TensorFlow it arose.
_TRACE = re.compile(r"=== Source Location Trace: === *|\S+\.cc:\d+|")
_ALWAYS = (
    "oneDNN custom operations are on",
    "This TensorFlow binary is optimized to use available CPU instructions",
    r"Unable to register cu\w+ factory: Attempting to register factory",
    "computation placer already registered",
)
_WITH_NO_GPU = (
    "Could not find cuda drivers on your machine",
    "failed call to cuInit",
    "TF-TRT Warning: Could not find TensorRT",
)

# Trainer and Lightning cells get this option without asking, since one process needs none.
_UNUSED_PARAMETERS = re.compile(
    r"(\[rank\d+\]:)?\[W[^]]+\] Warning: find_unused_parameters=True was"
)

# Each device's thread writes this line bit by bit, so the lines of one rank may be mixed.
_GLOO = "[Gloo] Rank "
_GLOO_BITS = re.compile(
    r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : "
    r"|\d+|\n"
)


class GlooFilter:
    """For native standard output, on which Gloo greets each group that it connects."""

    def __init__(self) -> None:
        self._open_lines = 0

    def feed(self, text: str) -> str:
        return _GLOO_BITS.sub(self._shown, text) if self._open_lines or _GLOO in text else text

    def _shown(self, bit: re.Match[str]) -> str:
        self._open_lines += bit[0] == _GLOO
        if not self._open_lines:
            return bit[0]
        self._open_lines -= bit[0] == "\n"
        return ""


class NoiseFilter:
    """For one stream of native output, which may arrive cut at any point."""

    def __init__(self) -> None:
        self._held, self._is_hiding = "", False

    def feed(self, text: str) -> str:
        *lines, rest = (self._held + text).split("\n")
        # A logger ends its line at once. Anything else may be a progress bar, and must not wait.
        is_log = re.match(r"[IWE]\d{4} |\d{4}-\d\d-\d\d \d\d:", rest) or rest.startswith(
            (_BANNER[:16], _HINT[:16])
        )
        self._held, rest = (rest, "") if is_log else ("", rest)
        return "".join(f"{line}\n" for line in lines if not self._hides(line)) + rest

    def _hides(self, line: str) -> bool:
        self._is_hiding = _is_noise(line) or (self._is_hiding and bool(_TRACE.fullmatch(line)))
        return self._is_hiding


def _is_noise(line: str) -> bool:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        return False
    if line.startswith((_BANNER, _HINT)) or _UNUSED_PARAMETERS.match(line):
        return True
    if not (head := re.match(_HEAD, line)):
        return False
    message = line[head.end() :]
    is_about_gpus = message.startswith(_WITH_NO_GPU)
    return not nvidia.is_expected() if is_about_gpus else bool(re.match("|".join(_ALWAYS), message))
