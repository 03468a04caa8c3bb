"""Finding and sharing accelerators, with a stand-in for nvidia-smi and for the PCI bus."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcluster.cluster.scheduler.placement import share_out
from nbcluster.cluster.worker import devices
from nbcluster.cluster.worker.devices import has_tpu, visible_gpus

A, B, C = (f"GPU-{start}-1f2e-3d4c-5b6a-798877665544" for start in ("aa110000", "aa220000", "cc33"))
M, N = "MIG-11112222-aaaa-5bbb-8ccc-000000000001", "MIG-33334444-aaaa-5bbb-8ccc-000000000002"


def listing(*uuids, models=("NVIDIA H100 80GB HBM3",) * 3):
    return "\n".join(f"GPU {at}: {models[at]} (UUID: {uuid})" for at, uuid in enumerate(uuids))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the GPUs seen under an nvidia-smi that runs `script`; None means that there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    def seen(script, variable=None):
        if script is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if variable is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
        return visible_gpus()

    return seen


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [A, B, C]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,0", [C, A]),
        (" 1 , 2 ", [B, C]),
        ("0,1,", [A, B]),
        ("0,,1", [A]),
        ("0,2,-1,1", [A, C]),
        ("1,7,0", [B]),
        ("1,7,1", [B]),
        ("0,1,0", []),
        ("01,+2", [B, C]),
        ("1gpu,2", [B, C]),
        ("0 1", [A]),
        ("9" * 5000, []),
        (f"{C},{A}", [C, A]),
        ("GPU-aa2,GPU-c", [B, C]),
        ("GPU-c,GPU-aa,GPU-aa1", [C]),
        ("GPU-ff,GPU-c", []),
        (f"GPU-c,{C}", []),
        (f"0,{B}", [A]),
        (f"{B},0", [B]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_variable_is_read_as_cuda_reads_it(machine, variable, expected):
    script = f"echo '{listing(A, B, C)}'"
    assert machine(script, variable) == expected
    assert machine(script, ",".join(expected)) == expected


def test_jobs_that_each_number_their_gpu_0_keep_their_own(machine):
    jobs = {gpu: ("node", machine(f"echo '{listing(gpu)}'", "0")) for gpu in (A, B)}
    assert share_out(jobs) == {A: [A], B: [B]}


def test_an_index_stays_one_where_cuda_may_order_unlike_cards_differently(machine, monkeypatch):
    script = f"echo '{listing(A, B, models=['Quadro P400', 'NVIDIA A100'])}'"
    assert machine(script, "0,5") == ["0"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert machine(script, "0,5") == [A]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [M, N]),
        ("0", [A]),
        ("1", [M, N]),
        (N, [N]),
        ("MIG-3333", [N]),
        ("MIG-9999", []),
        (f"{A},{N}", [N]),
        (f"MIG-{B}/1/0", [f"MIG-{B}/1/0"]),
    ],
)
def test_a_split_card_is_offered_as_its_instances(machine, variable, expected):
    parts = f"  MIG 3g.40gb     Device  0: (UUID: {M})\n  MIG 3g.40gb     Device  1: (UUID: {N})"
    assert machine(f"echo '{listing(A, B)}\n{parts}'", variable) == expected


@pytest.mark.parametrize("script", [None, "exit 18", f"exec {shutil.which('sleep')} 600"])
def test_the_variable_is_trusted_when_nvidia_smi_cannot_tell(machine, monkeypatch, script):
    monkeypatch.setattr(devices, "SMI_SECONDS", 0.2)
    assert machine(script) == []
    assert machine(script, "3, 1,-1,2") == ["3", "1"]
    assert machine(script, "1,1") == []


def test_the_variable_cannot_add_gpus_to_a_machine_without_any(machine):
    assert machine("echo No devices were found; exit 6", "0") == []


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([("h", "0123"), ("h", "0123")], ["01", "23"]),
        ([("h", "012"), ("h", "012")], ["0", "1"]),
        ([("h", "0"), ("h", "0")], ["0", ""]),
        ([("h", "01"), ("g", "01")], ["01", "01"]),
        ([("h", "01"), ("h", "0")], ["1", "0"]),
        ([("h", "01"), ("h", "12"), ("h", "0")], ["1", "2", "0"]),
        ([("h", ""), ("h", "10")], ["", "10"]),
        ([("pod-1", [A, B]), ("pod-2", [A, B])], [[A], [B]]),
        ([("h", [M, N])], [[M]]),
        ([("h", [M, N]), ("h", [M, N])], [[M], [N]]),
        ([("h", "0"), ("h", [A]), ("g", "0")], ["", [A], "0"]),
    ],
)
def test_shares(seen, expected):
    shares = share_out({f"w{at}": (host, list(gpus)) for at, (host, gpus) in enumerate(seen)})
    assert list(shares.values()) == [list(gpus) for gpus in expected]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("gh"), st.lists(st.sampled_from("012345"))), max_size=7))
def test_no_gpu_goes_to_two_workers_or_to_one_that_cannot_see_it(seen):
    workers = {f"w{at}": worker for at, worker in enumerate(seen)}
    shares = share_out(workers)
    given_out = [(workers[name][0], gpu) for name, share in shares.items() for gpu in share]
    assert len(given_out) == len(set(given_out))
    for name, (host, gpus) in workers.items():
        assert set(shares[name]) <= set(gpus)
        assert shares[name] or all((host, gpu) in given_out for gpu in gpus)


def test_a_tpu_is_told_from_googles_other_devices(tmp_path, monkeypatch):
    def plug_in(slot, vendor, device):
        (tmp_path / "bus" / slot).mkdir(parents=True)
        (tmp_path / "bus" / slot / "vendor").write_text(f"{vendor}\n")
        (tmp_path / "bus" / slot / "device").write_text(f"{device}\n")

    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path / "bus")
    assert not has_tpu()
    plug_in("network", "0x1ae0", "0x0042")
    plug_in("other", "0x8086", "0x0063")
    assert not has_tpu()
    plug_in("v5e", "0x1ae0", "0x0063")
    assert has_tpu()
