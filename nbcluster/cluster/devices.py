"""Finding this machine's GPUs without loading a framework."""

import os
import shutil
import subprocess


def visible_gpus() -> list[str]:
    """The GPUs that a child may use, as entries for CUDA_VISIBLE_DEVICES."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        entries = [entry.strip() for entry in chosen.split(",")]
        return [entry for entry in entries if entry and not entry.startswith("-")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
