"""Random numbers under sharding: one process's for weights, and each rank's own for its rows."""

import pytest

from tests.trainer.backends.torch.sharding.cells import assert_close, assert_plain

pytestmark = [pytest.mark.torch, pytest.mark.wide, pytest.mark.timeout(600)]

RECOMPUTED = """
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

class Blocks(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 9), nn.Dropout(dropout), nn.Linear(9, 4)) for _ in range(2)
        )
    def forward(self, x, call):
        for block in self.blocks:
            x = call(block, x)
        return x

def step(has_root, dropout, **options):
    torch.manual_seed(0)
    model = Blocks(dropout)
    for module in (*model.blocks, model)[: 2 + has_root]:
        fully_shard(module)
    call = lambda block, x: checkpoint(block, x, **options) if options else block(x)
    model(x.clone().requires_grad_(), call).square().sum().backward()
    return [p.grad.full_tensor() for p in model.parameters()], gathered(torch.rand(()))

pairs = [
    (step(has_root, dropout, **options), step(has_root, dropout))
    for has_root in (False, True)
    for dropout, options in (
        (0.5, {"use_reentrant": False}),
        (0.5, {"use_reentrant": True}),
        (0.0, {"use_reentrant": False, "preserve_rng_state": False}),
    )
]
"""
DRAWS = """
torch.manual_seed(0)
layer = nn.Embedding(7, 5, padding_idx=5)
if dist.is_initialized():
    from torch.distributed.fsdp import fully_shard
    fully_shard(layer)
layer.reset_parameters()
weight = layer.weight.detach()
drawn = [
    weight.clone(),
    torch.randn_like(weight),
    torch.rand_like(weight, dtype=torch.float64),
    torch.randint_like(weight, 3, 99),
    torch.bernoulli(weight.sigmoid()),
    nn.functional.dropout(weight, 0.5),
    torch.native_dropout(weight, 0.5, True)[0],
    weight.clone().uniform_(2, 3, generator=torch.Generator().manual_seed(1)),
    weight.clone().log_normal_(),
    nn.init.trunc_normal_(weight.clone()),
    torch.rand(()),
]
del layer, weight
"""


def test_a_recomputed_block_gets_the_same_dropout(cells):
    cells.remote(RECOMPUTED)
    for recomputed, plain in cells["pairs"]:
        assert_close(recomputed, plain)
        assert recomputed[1][0] == recomputed[1][1]


def test_the_ranks_draw_alike_after_a_forward_pass_that_fails(cells):
    cells.remote("""
    model = shard(Net(0.5))
    try:
        model(x[:, :3])
    except RuntimeError:
        after = gathered(torch.rand(()))
    """)
    assert cells["after"][0] == cells["after"][1]
    assert_plain(cells["model"])


def test_a_sharded_tensor_gets_the_values_of_a_whole_one(cells):
    cells.local(DRAWS)
    expected = cells.pop("drawn")
    cells.remote(DRAWS)
    assert_close(cells["drawn"], expected, 1e-6)
    assert not cells["drawn"][0][5].any()
