"""The process group that a cell finds, and what ordinary distributed code does with it."""

import pytest

from nbcluster import RemoteError
from tests.support import notices

pytestmark = pytest.mark.torch


def test_ranks_find_a_ready_group_and_stay_warm_without_tensorflow(cells):
    # The notebook's TensorFlow, and its settings, must not follow the cell.
    import keras  # noqa: F401

    cell = """
    import psutil, sys
    from torch.utils.tensorboard import SummaryWriter
    SummaryWriter("log").add_scalar("a", 1, 0)
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    seen = gathered([os.environ[name] for name in names])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    backend, pids = dist.get_backend(), gathered(os.getpid())
    loaded = gathered([name for name in ("tensorflow", "keras") if name in sys.modules])
    sockets = psutil.Process().net_connections()
    listening = gathered([c.laddr.ip for c in sockets if c.status == "LISTEN"])
    del store, sockets
    """
    cells.remote(cell)
    assert cells["seen"] == [[rank, "0", "2", "1", "127.0.0.1"] for rank in "01"]
    assert (cells["backend"], cells["total"].item(), cells["loaded"]) == ("gloo", 3, [[], []])
    assert cells["listening"] == [["127.0.0.1"] * 2, ["127.0.0.1"]]
    first = cells["pids"]
    cells.remote(cell)
    assert cells["pids"] == first


TUTORIAL = """
import torch.multiprocessing as mp

def setup(rank, world_size):
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
    dist.init_process_group("nccl", rank=rank, world_size=world_size)

def demo(rank, world_size):
    setup(rank, world_size)
    model = DDP(nn.Linear(3, 1))
    for step in range(2):
        model(torch.full((2, 3), float(rank))).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        if rank == 0:
            os.makedirs("saved", exist_ok=True)
            torch.save(model.state_dict(), "saved/model.pt")
        with open("mine.txt", "w") as file:
            file.write(str(rank))
        dist.barrier()
        assert torch.equal(torch.load("saved/model.pt")["module.weight"], model.module.weight)
        assert open("mine.txt").read() == str(rank)
    results.extend(gathered(model.module.weight.grad.tolist()))
    dist.destroy_process_group()

results = []
for again in range(2):
    mp.spawn(demo, args=(2,), nprocs=2, join=True)
"""


def test_a_tutorial_that_spawns_and_makes_its_own_group_runs_unchanged(cells, folder):
    cells.remote(TUTORIAL)
    assert cells["results"] == [[[2.0, 2.0, 2.0]]] * 4
    assert (folder / "saved" / "model.pt").exists()
    with pytest.raises(RemoteError, match=r"world_size=4, but this is rank \d of 2"):
        cells.remote("dist.init_process_group('gloo', rank=0, world_size=4)")
    with pytest.raises(RemoteError, match=r"asked for 8 processes, but the run has 2 ranks"):
        cells.remote("torch.multiprocessing.spawn(print, nprocs=8)")


TRAINING = """
torch.manual_seed(1)
data = TensorDataset(x := torch.randn(64, 4), x @ torch.arange(4.0)[:, None])
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
ranks = nbcluster.world_size()
model = DDP(net) if ranks > 1 else net
sampler = DistributedSampler(data, ranks, nbcluster.rank())
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
for epoch in nbcluster.epochs(5, state=[model, optimizer, scheduler]):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(data, 16 // ranks, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    scheduler.step()
weights, after = nn.utils.parameters_to_vector(model.parameters()), torch.rand(1).item()
"""


def test_two_workers_with_half_the_batch_each_match_one_process(cells):
    cells.local(TRAINING)
    expected, after = cells["weights"], cells["after"]
    run = cells.remote(TRAINING)
    assert cells["weights"] is not expected
    assert (cells["weights"] - expected).abs().max() < 1e-5
    assert (cells["after"], run.epoch, notices(run)) == (after, 5, "")
    assert cells["model"] is cells["net"]


def test_ranks_agree_on_models_and_splits_but_not_on_dropout_or_augmentation(cells):
    cell = """
    import random
    from torch.utils.checkpoint import checkpoint

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 2
        def __getitem__(self, index):
            torch.rand(index)
            return torch.tensor([torch.rand(()), random.random(), np.random.rand()])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.drop = nn.Parameter(torch.ones(64)), nn.Dropout()
        def forward(self, x):
            return checkpoint(lambda x: self.drop(x * self.scale), x, use_reentrant=False)

    weights = gathered(nn.Linear(3, 3).weight.tolist())
    model = DDP(Net())
    masks = [model(torch.ones(64)) for _ in range(2)]
    masks[1].sum().backward()
    assert torch.equal(model.module.scale.grad, sum(gathered(masks[1].detach())) / 2)
    masks = gathered([mask.tolist() for mask in masks])
    noise = [
        gathered(next(iter(DataLoader(Noisy(), sampler=sampler, num_workers=n)))[0].tolist())
        for sampler in [DistributedSampler(Noisy())] for n in (0, 1)
    ]
    split = torch.utils.data.random_split(range(20), [0.5, 0.5])[0].indices
    later = gathered((split, random.random(), np.random.rand(), np.random.default_rng().random()))
    """
    cells.remote(cell, seed=3)
    assert cells["weights"][0] == cells["weights"][1]
    assert cells["later"][0] == cells["later"][1]
    assert len({tuple(mask) for rank in cells["masks"] for mask in rank}) == 4
    assert all(a != b for ranks in cells["noise"] for a, b in zip(*ranks, strict=True))
    first = cells["masks"], cells["noise"]
    cells.remote(cell, seed=3)
    assert (cells["masks"], cells["noise"]) == first


def test_scalars_reach_the_panel_once_and_the_event_file_comes_home(cells, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cells.local("from torch.utils.tensorboard import SummaryWriter; made = SummaryWriter('early')")
    run = cells.remote("""
    writer = SummaryWriter("logs/train")
    for step in range(3):
        writer.add_scalar("loss/total", torch.tensor(step + 10.0 * dist.get_rank()), step)
    writer.add_scalars("pair", {"a": 1}, 5)
    writer.add_histogram("weights", torch.arange(9.0), 0)
    made.add_scalar("new", 0.5, 1, new_style=True, double_precision=True)
    with SummaryWriter() as default:
        default.add_scalar("x", 2, 0)
    """)
    assert run.scalars == {
        "train/loss/total": [(0, 0), (1, 1), (2, 2)],
        "pair_a/pair": [(5, 1)],
        "early/new": [(1, 0.5)],
        "runs/x": [(0, 2)],
    }
    events = EventAccumulator(str(folder / "logs" / "train")).Reload()
    assert [point.value for point in events.Scalars("loss/total")] == [0, 1, 2]
    cells["made"].close()


def test_training_without_the_wrapper_is_pointed_out(cells):
    run = cells.remote("torch.optim.SGD(nn.Linear(1, 1).parameters()).step()")
    assert "Each rank trained a copy of its own" in notices(run)


def test_sends_and_uneven_inputs_under_join_are_no_divergence(cells):
    cells.remote("""
    import time
    model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    with model.join():
        for _ in range(1 + 2 * dist.get_rank()):
            model(torch.randn(4, 2)).sum().backward()
    message = torch.tensor([7.0 * dist.get_rank()])
    dist.send(message, 0) if dist.get_rank() else dist.recv(message, 1)
    dist.barrier()
    """)
    assert cells["message"].item() == 7


STRAYS = {
    "the others finish": ("if dist.get_rank() == 0: dist.barrier()  # here", "finished the cell"),
    "another collective": (
        "dist.all_reduce(torch.ones(1 + dist.get_rank()))  # here",
        r"all_reduce of \d x torch.float32, but rank \d is at all_reduce of \d",
    ),
    "the epoch ends": (
        """
        for epoch in nbcluster.epochs(2):
            if dist.get_rank() == 1:
                dist.all_reduce(torch.ones(1))  # here
        """,
        "rank 0 has gone on to the end of the epoch",
    ),
    "one more backward pass": (
        """
        model = DDP(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=1)
        for epoch in nbcluster.epochs(2):
            for step in range(3 - dist.get_rank()):
                model(torch.ones(600)).sum().backward()  # here
        """,
        "rank 1 is in a different one",
    ),
}


@pytest.mark.parametrize("case", STRAYS)
def test_a_collective_that_some_ranks_skip_fails_with_its_line(cells, case):
    source, reason = STRAYS[case]
    with pytest.raises(RemoteError, match=reason) as caught:
        cells.remote(source)
    assert "RanksDiverged" in str(caught.value)
    assert "# here" in str(caught.value)
