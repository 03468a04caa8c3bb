"""Several ranks on one worker, and who can reach their ports."""

import socket

import pytest

import nbcluster
from tests.support import PATIENCE, Cells, notices
from tests.trainer.backends.torch.conftest import IMPORTS

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

CELL = """
import signal
model = DDP(nn.Linear(300, 300))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in nbcluster.epochs(3, state=[model, optimizer]):
    if epoch == 2 and dist.get_rank() == 1 and os.path.exists(armed):
        os.remove(armed)
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(data[dist.get_rank()]).sum().backward()
    optimizer.step()
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"
seen, pids = gathered([os.environ[name] for name in names]), gathered(os.getpid())
"""


def test_a_worker_has_one_rank_for_each_gpu(folder, tmp_path, monkeypatch, every_epoch):
    """The GPUs are only named: PyTorch finds none, and so the ranks use Gloo."""
    import torch

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setenv("PATH", str(tmp_path))
    (armed := tmp_path / "armed").touch()
    with nbcluster.connect(workers=2) as cluster:
        cells = Cells(cluster)
        cells.local(IMPORTS + f"armed, data = {str(armed)!r}, torch.randn(4, 100, 300)")
        run = cells.start(CELL, seed=1)
        run.result(3 * PATIENCE)
        assert "Rank 1 was lost" in notices(cells.finish(run))
        recovered, pids = cells["model"].weight, cells["pids"]
        cells.remote(CELL, seed=1)
    assert [row[:4] for row in cells["seen"]] == [[str(r), str(r % 2), "4", "2"] for r in range(4)]
    assert sorted(row[4] for row in cells["seen"]) == ["0,1", "0,1", "2,3", "2,3"]
    assert cells["pids"] == pids
    assert torch.equal(cells["model"].weight, recovered)
    torch.testing.assert_close(recovered.grad[0], cells["data"].sum(1).mean(0))


def test_the_store_and_gloo_admit_only_the_gangs_hosts(cells):
    cells.remote("""
    import psutil
    dist.new_group([0, 1], backend="gloo")
    connections = psutil.Process().net_connections
    ports = sum(gathered([c.laddr.port for c in connections() if c.status == "LISTEN"]), [])
    del connections
    """)
    assert len(cells["ports"]) == 3
    for port in cells["ports"]:
        socket.create_connection(("127.0.0.1", port), 10).close()
        with pytest.raises(TimeoutError):
            socket.create_connection(("127.0.0.1", port), 0.5, source_address=("127.0.0.2", 0))
