"""What the image's installer asks for. No test builds the image."""

import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("extras", "steps"),
    [
        ("", ["src[tensorflow] pandas"]),
        ("optuna", ["src[tensorflow,optuna] pandas"]),
        ("jax", ["src[jax] pandas"]),
        ("tpu,optuna", ["src[jax,optuna] jax[tpu] pandas"]),
        ("torch", ["src[torch] pandas"]),
        ("gpu,torch,optuna", ["--torch-backend cu126 src[torch,optuna] pandas", "src[gpu]"]),
        ("torch,gpu", ["--torch-backend cu126 src[torch] pandas", "src[gpu]"]),
    ],
)
def test_each_framework_gets_its_build(tmp_path, extras, steps):
    for name, body in {"pip": "", "uv": 'shift 5; echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    given = {"EXTRAS": extras, "PACKAGES": "pandas", "TORCH_CUDA": "cu126"}
    command = ["sh", ROOT / "docker" / "install", "src"]
    printed = subprocess.check_output(command, env=given | {"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert printed.decode().splitlines() == steps
