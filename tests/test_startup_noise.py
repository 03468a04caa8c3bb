"""TensorFlow's start-up lines are left out, and its real errors are not."""

import pytest

from nbcluster.startup_noise import GlooFilter, NoiseFilter
from tests.support import Kernel

CUINIT = "E0000 00:00:17.1 42 cuda_platform.cc:51] failed call to cuInit: UNKNOWN ERROR (303)\n"
CUINIT += "=== Source Location Trace: ===\nxla/cuda_status.cc:50\n\n"
NOISE = (
    "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n"
    "2026-01-02 03:04:05.6: I tensorflow/core/util/port.cc:153] oneDNN custom operations are on.\n"
    f"{CUINIT}"
)
REAL = "E0000 00:00:17.1 42 op.cc:1] OP_REQUIRES failed\nthe user's own\n 50%|##"


def test_only_known_lines_go_even_if_they_arrive_in_two_parts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    for cut in (0, 30, 120, 200, len(NOISE) + 9):
        noise, text = NoiseFilter(), NOISE + REAL
        assert noise.feed(text[:cut]) + noise.feed(text[cut:]) == REAL


@pytest.mark.parametrize(
    ("name", "shown"), [("CUDA_VISIBLE_DEVICES", CUINIT), ("TF_CPP_MIN_LOG_LEVEL", NOISE)]
)
def test_cuda_errors_stay_where_a_gpu_is_expected_and_all_stay_on_request(monkeypatch, name, shown):
    monkeypatch.setenv(name, "0")
    assert NoiseFilter().feed(NOISE) == shown


def test_gloos_greetings_go_even_if_two_threads_mix_them():
    expected = "Expected number of connected peer ranks is : "
    bits = ["[Gloo] Rank ", "0", " is connected to ", "3", " peer ranks. ", expected, "3", "\n"]
    for written in (bits, [bit * 2 for bit in bits], [*bits[:5], *bits, *bits[5:]]):
        assert GlooFilter().feed(f"1\n{''.join(written)}2\n") == "1\n2\n"
    noise = GlooFilter()
    assert "".join(map(noise.feed, [*bits, "7 of 9"])) == "7 of 9"


def test_a_trainer_shows_the_real_one_alone(cells):
    run = cells.remote(f"import os; os.write(2, {(NOISE + REAL).encode()!r})", workers=1)
    assert run.logs() == REAL


@pytest.mark.wide
def test_a_kernel_starts_tensorflow_quietly(folder, monkeypatch):
    # Under pytest, ipykernel would leave native output alone.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    with Kernel(folder, CUDA_VISIBLE_DEVICES="-1") as kernel:
        kernel.run("%load_ext nbcluster")
        source = """
            import os, time, tensorflow as tf
            tf.constant(1)
            os.write(2, b"the end")
            time.sleep(1000)
        """
        reply = kernel.read(kernel.start(source), lambda reply: "the end" in reply.stderr)
        assert reply.stderr.strip() == "the end"
