"""Sharded models: they train as in one process, and come back whole or stay on the workers."""

import dask.config
import pytest

from nbcluster import ClusterError, RemoteError
from nbcluster.shipping.remote_values import RemoteValue
from tests.support import in_ci, notices
from tests.trainer.backends.torch.sharding.cells import (
    assert_close,
    assert_plain,
    in_one_process,
    outcome,
    training,
)

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

MESH = "dist.init_device_mesh('cpu', {}, mesh_dim_names=('copies', 'shards'))"
LAYOUTS = {
    "2 ranks": (2, ""),
    "3 ranks": (3, ""),
    "1 rank": (1, ""),
    "gathered until backward": (2, ", reshard_after_forward=False"),
    "two copies": (2, f", mesh=dist.is_initialized() and {MESH.format((2, 1))}"),
    "two dimensions": (2, f", mesh=dist.is_initialized() and {MESH.format((1, 2))}"),
}
# Of the sizes below, only the model with its gradients fits.
WIDE = """
from torch.distributed.fsdp import fully_shard
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 1))
for layer in (*model, model):
    fully_shard(layer{options})
model.to_empty(device="cpu")
torch.manual_seed(0)
for layer in model:
    layer.reset_parameters()
optimizer = torch.optim.Adam(model.parameters(), 0.001)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
train(model, optimizer);
"""
WIDE_AND_WHOLE = """
torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 1))
own = torch.optim.Adam(whole.parameters(), 0.001)
for _ in range({}):
    train(whole, own)
"""


def room(size):
    return dask.config.set({"nbcluster.ship.limit": size})


@pytest.mark.parametrize("layout", in_ci(LAYOUTS, "2 ranks"))
def test_it_trains_as_in_one_process_and_goes_on_in_a_second_cell(cells, layout):
    workers, options = LAYOUTS[layout]
    more = f"shard(model{options})\nnorms.append(train(model, optimizer))"
    expected = in_one_process(cells, source := training(options=options))
    later = in_one_process(cells, f"{source}\n{more}")

    cells.remote(source, workers=workers)
    assert_close(outcome(cells), expected)
    assert_plain(model := cells["model"])
    assert model.tied.weight is model.head.weight is cells["sharded_weights"]["head.weight"]

    cells.remote(more, workers=workers)
    assert cells["model"] is model
    assert_close(outcome(cells), later)
    assert_plain(model)
    assert model.head.weight in cells["optimizer"].state


@pytest.mark.parametrize("layout", in_ci(["2 ranks", "two dimensions"], "2 ranks"))
def test_one_that_does_not_fit_stays_trains_on_and_is_saved_from_there(cells, layout):
    import torch.distributed.checkpoint as dcp

    with room("500 kB"):
        run = cells.remote(WIDE.format(options=LAYOUTS[layout][1]))
        assert "`model` (sharded Sequential of 1.93 MiB)" in notices(run)
        assert {type(cells[name]) for name in ("model", "optimizer", "layer")} == {RemoteValue}
        cells.remote("train(model.to('cpu'), optimizer); scheduler.step()")
        cells.remote("""
        import torch.distributed.checkpoint as dcp
        dcp.save(model.state_dict(), checkpoint_id="saved")
        dcp.async_save(model.state_dict(), checkpoint_id="later").result()
        # Every rank can read all of it, as from one disk.
        copy = {"1.weight": torch.zeros(500, 500)}
        dcp.load(copy, checkpoint_id="saved")
        assert torch.equal(copy.pop("1.weight"), model[1].weight.full_tensor())
        """)
    cells.local(WIDE_AND_WHOLE.format(2))
    expected = cells["whole"].state_dict()
    for folder in ("saved", "later"):
        loaded = {name: weight * 0 for name, weight in expected.items()}
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(loaded, checkpoint_id=folder)
        assert_close(loaded, expected, 1e-4)
    pulled = cells.cluster._session.pull("model", cells["model"], {})
    assert_plain(pulled)
    assert_close(pulled.state_dict(), loaded, 0)


def test_a_model_may_fit_where_its_optimizer_does_not(cells):
    with room("3 MB"):
        cells.remote(WIDE.format(options=""))
        assert_plain(cells["model"])
        with pytest.raises(ClusterError, match=r"`optimizer` stayed .* own copy of `model`"):
            cells.remote("train(model, optimizer)")


@pytest.mark.wide
def test_an_input_that_grows_too_large_leaves_the_notebooks_object_alone(cells):
    cells.local("with torch.device('meta'): model = nn.Sequential(nn.Linear(500, 500))")
    before = cells["model"]
    with room("500 kB"):
        cells.remote("""
        from torch.distributed.fsdp import fully_shard
        fully_shard(model).to_empty(device="cpu")[0].reset_parameters()
        """)
        cells.remote("shape = tuple(model(torch.ones(3, 500)).shape)")
    assert (type(cells["model"]), cells["shape"]) == (RemoteValue, (3, 500))
    assert before[0].weight.is_meta


def test_each_ranks_rows_get_their_own_dropout(cells):
    cells.remote("""
    masks = gathered(shard(Net(0.5))(x).detach())
    after = gathered(torch.rand(()))
    """)
    assert not cells["masks"][0].equal(cells["masks"][1])
    assert cells["after"][0] == cells["after"][1]


@pytest.mark.wide
def test_shards_that_one_rank_alone_holds_stay(cells):
    run = cells.remote("""
    model = shard(Net())
    best = model.state_dict() if nbcluster.rank() == 0 else None
    """)
    assert "whose shards not every rank has" in notices(run)
    assert_plain(cells["model"])


REFUSED = {
    "an older optimizer": (
        "model = Net(); old = torch.optim.SGD(model.parameters()); train(shard(model), old)",
        "Make it after the model is sharded",
    ),
    "FullyShardedDataParallel": (
        "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP; FSDP(Net())",
        "needs GPUs, and these workers have none",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_says_so(cells, case):
    source, message = REFUSED[case]
    with pytest.raises(RemoteError, match=message):
        cells.remote(source)


def test_a_sharded_model_can_be_moved_and_converted(cells):
    source = """
    torch.manual_seed(0)
    model = shard(Net())
    for _ in range(2):
        model.double().to("cpu").float()
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    """
    cells.local(source)
    expected = cells.pop("model").state_dict()
    cells.remote(source)
    assert_close(cells["model"].state_dict(), expected)


@pytest.mark.wide
@pytest.mark.usefixtures("every_epoch")
@pytest.mark.parametrize("when", ["at the end", "at a checkpoint"])
def test_weights_that_were_left_out_get_a_notice(cells, when):
    loop = "range(2)" if when == "at the end" else "nbcluster.epochs(2, state=model)"
    source = f"""
    from torch.distributed.fsdp import fully_shard
    model = Net()
    for module in SHARDED:
        fully_shard(module)
    for epoch in {loop}:
        own = x[nbcluster.rank() :: 2]
        model(own).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    {"" if when == "at the end" else "del model"}
    """
    run = cells.remote(source.replace("SHARDED", "model.layers"))
    assert notices(run).count("not sharded differ between the ranks") == 1
    assert "differ" not in notices(cells.remote(source.replace("SHARDED", "*model.layers, model")))


@pytest.mark.wide
def test_the_search_for_shards_copies_no_array():
    import numpy as np

    from nbcluster.trainer.backends.torch.sharding.pieces import tensors_in

    # Its copy would not fit in any memory.
    assert tensors_in({"rows": np.broadcast_to(0.0, (2**28, 2**28))}, {}) == []
