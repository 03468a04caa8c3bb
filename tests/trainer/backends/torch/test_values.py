"""Tensors, modules, optimizers and loaders, on their way to a cell and back."""

import warnings

import pytest

from nbcluster.protocol.blobs import blob_of
from nbcluster.shipping.packing import Packer
from nbcluster.shipping.unpacking import Unpacker
from tests.support import notices

pytestmark = pytest.mark.torch


def travel(value):
    blobs = {}

    def store(data):
        blobs[blob_of(data)] = bytes(data)
        return blob_of(data)

    packer = Packer({})
    packer.add("value", value)
    parcel = packer.seal(store)
    ((_, copy),) = Unpacker(parcel, lambda blob: bytearray(blobs[blob]), {}).records()
    return copy, parcel


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_sort_of_tensor_arrives_equal():
    import torch

    grid = torch.arange(12.0).reshape(3, 4)
    dtypes = (torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.complex64)
    with torch.inference_mode():
        inferred = grid + 1
    tensors = [
        *(grid.to(dtype) for dtype in dtypes),
        *(grid.T, grid[1:, ::2], grid[0].expand(5, 4), grid[:0], grid[1, 1], torch.empty(0)),
        *(grid.to_sparse(), grid.to_sparse_csr(), (grid * 1j).conj(), inferred),
        torch.quantize_per_tensor(grid, 0.5, 0, torch.qint8),
        torch.nn.Parameter(grid, requires_grad=False),
    ]
    for tensor, copy in zip(tensors, travel(tensors)[0], strict=True):
        assert (type(copy), copy.requires_grad) == (type(tensor), False)
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
    loss, _ = travel((grid.clone().requires_grad_() * 2).sum())
    assert (loss.item(), loss.requires_grad) == (132, False)
    # Neither side has lost the right to grow.
    assert grid.resize_(99).numel() == travel(grid)[0].resize_(200).numel() - 101


def test_large_tensors_travel_apart_once_and_small_views_travel_alone():
    import torch

    data = torch.randn(1000, 1000)
    (whole, turned), parcel = travel([data, data.T])
    assert [blob.size for blob in parcel.buffers] == [4_000_000]
    assert parcel.stream.size < 2000
    assert parcel.buffers == travel(data.clone())[1].buffers
    whole[3, 5] = 77
    assert turned[5, 3] == 77
    rows, parcel = travel(data[500:520])
    assert [blob.size for blob in parcel.buffers] == [80_000]
    assert torch.equal(rows, data[500:520])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_awkward_modules_arrive_working():
    import torch
    from torch import nn

    x = torch.randn(2, 4)
    for module in (
        nn.LSTM(4, 3),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
        nn.utils.weight_norm(nn.Linear(4, 3)),
        nn.TransformerEncoderLayer(4, 2, 8),
        torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 3), nn.ReLU())),
    ):
        torch.testing.assert_close(travel(module.eval())[0](x), module(x), rtol=0, atol=0)
    assert travel(nn.LazyLinear(3))[0](x).shape == (2, 3)


def test_what_was_on_a_gpu_arrives_on_the_cpu_where_there_is_none():
    import torch

    from nbcluster.shipping.kinds import torch_tensors

    assert travel(torch.device("cuda", 3))[0] == torch.device("cpu")
    rebuild, (data, _) = torch_tensors._reduce_storage(torch.ones(3).untyped_storage())
    assert rebuild(data, "cuda").device == torch.device("cpu")


SETUP = """
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 4), nn.BatchNorm1d(4)
        self.out = nn.Linear(4, 5, bias=False)
        self.out.weight = self.embed.weight
    def forward(self, tokens):
        return self.out(self.norm(self.embed(tokens)))

torch.manual_seed(0)
model = Tied()
optimizer = torch.optim.Adam(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
alias, before = model.embed.weight.detach(), model.embed.weight.detach().clone()

def train(model):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.arange(5)), torch.arange(5).roll(1)).backward()
    optimizer.step()
    scheduler.step()
"""


def test_the_notebooks_module_and_optimizer_are_trained_in_place(cells):
    import torch

    cells.local(SETUP + "for _ in range(4): train(model)")
    expected = cells["model"].state_dict()
    cells.local(SETUP)
    model, optimizer, weight = cells["model"], cells["optimizer"], cells["model"].embed.weight
    for _ in range(2):
        run = cells.remote("model = DDP(model); train(model)")
        assert (run.logs(), notices(run)) == ("", "")
        with warnings.catch_warnings(action="error"):
            cells.local("train(model)")
    assert (cells["model"], cells["optimizer"]) == (model, optimizer)
    assert (
        model.out.weight is model.embed.weight is weight is optimizer.param_groups[0]["params"][0]
    )
    assert torch.equal(cells["alias"], weight)
    assert not torch.equal(cells["before"], weight)
    torch.testing.assert_close(model.state_dict(), expected)
    assert optimizer.param_groups[0]["lr"] == 0.1 / 16


def test_submit_leaves_the_callers_module_alone(cells, cluster):
    import torch

    cells.local(SETUP)
    trained = cluster.submit("train(DDP(model))", cells, workers=2).result()
    assert torch.equal(cells["model"].embed.weight, cells["before"])
    assert not torch.equal(trained["model"].embed.weight, cells["before"])
    assert trained["optimizer"].param_groups[0]["params"][0] is trained["model"].embed.weight


def test_wrappers_stay_behind(cells):
    cells.local("lazy, given = nn.LazyLinear(2), nn.DataParallel(nn.Linear(1, 1))")
    cells.remote("""
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    compiled = torch.compile(DDP(net), backend="eager")
    output = compiled(torch.ones(20, 3))
    output.sum().backward()
    outputs = gathered(output.tolist())
    both = {"parallel": nn.DataParallel(net), "inner": nn.Sequential(torch.compile(net))}
    lazy.double()(torch.ones(1, 7).double())
    given.module.bias.data.fill_(3)
    """)
    net = cells["net"]
    assert cells["compiled"] is cells["both"]["parallel"] is cells["both"]["inner"][0] is net
    assert cells["outputs"][0] != cells["outputs"][1]
    assert repr(cells["lazy"]) == "Linear(in_features=7, out_features=2, bias=True)"
    cells.local("assert lazy(torch.ones(7).double()).shape == (2,) and given.module.bias == 3")


def test_a_sampler_gives_each_process_its_own_share(cells):
    cells.remote(
        "loader = DataLoader(range(6), 6, sampler=DistributedSampler(range(6), shuffle=False))"
    )
    assert [batch.tolist() for batch in cells["loader"]] == [[0, 1, 2, 3, 4, 5]]
    cells.remote("loader.sampler.set_epoch(4); shares = gathered(next(iter(loader)).tolist())")
    assert cells["shares"] == [[0, 2, 4], [1, 3, 5]]
    assert (len(cells["loader"].sampler), cells["loader"].sampler.epoch) == (6, 4)


def test_a_value_left_on_the_workers_is_found_by_a_cell_that_names_no_framework(cells, cluster):
    import dask.config

    with dask.config.set({"nbcluster.ship.return-limit": "100 kB"}):
        run = cells.remote("big = torch.ones(100_000); wide = nn.Linear(400, 400)")
    assert "Left on the workers for later %%cluster cells: `big`" in notices(run)
    assert cells["wide"].weight.shape == (400, 400)
    names = {"big": cells["big"]}
    assert cluster.submit("total = big.sum().item()", names, workers=2).result()["total"] == 100_000
    assert cluster._session.pull("big", cells["big"], {}).shape == (100_000,)


def test_settings_follow_the_notebook_and_not_the_last_cell(cells):
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        cells.remote("wide = torch.ones(1).dtype; torch.set_grad_enabled(False);")
    finally:
        torch.set_default_dtype(torch.float32)
    cells.remote("narrow, tracks = torch.ones(1).dtype, torch.is_grad_enabled()")
    assert (cells["wide"], cells["narrow"], cells["tracks"]) == (torch.float64, torch.float32, True)


def test_a_seed_from_a_plain_cell_goes_there_and_comes_back_advanced(cells):
    cells.local("torch.manual_seed(3); wanted = [torch.rand(1).item() for _ in range(3)]")
    cells.local("torch.manual_seed(3); drawn = []")
    for run in (cells.local, cells.remote, cells.local):
        run("drawn = drawn + [torch.rand(1).item()]")
    assert cells["drawn"] == cells["wanted"]


def test_a_runs_own_seed_leaves_the_notebooks_generator_alone(cells):
    cells.local("before = torch.initial_seed()")
    cells.remote("drawn = torch.rand(1)")
    cells.local("after = torch.initial_seed()")
    assert cells["after"] == cells["before"]
