"""One training cell, which shards its model on a cluster and leaves it whole in the notebook."""

# No size divides by 2 or 3, and the last layer's one row leaves other ranks an empty shard.
SETUP = """
import signal

class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7)])
        self.head, self.tied, self.drop = nn.Linear(7, 1), nn.Linear(7, 1), nn.Dropout(dropout)
        self.tied.weight = self.head.weight
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = self.drop(layer(x).tanh())
        return self.head(x) + self.tied(x * x)

def shard(model, **options):
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard
        for module in (*model.layers, model):
            fully_shard(module, **options)
    return model

def die_if_armed():
    if nbcluster.rank() == nbcluster.world_size() - 1 and os.path.exists(armed):
        os.remove(armed)
        os.kill(os.getpid(), signal.SIGKILL)

def train(model, optimizer):
    for rows in x.split(12):
        own = rows[nbcluster.rank() :: nbcluster.world_size()]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(own), own.sum(1, keepdim=True)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    # It leaves the outermost module with whole parameters.
    with torch.no_grad():
        model(x)
    return norm

x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
"""
MARKS = "__composable", "_is_fsdp", "_fsdp_use", "_is_distributed", "_mesh"
MAKE = """
torch.manual_seed(0)
model = shard(Net({dropout}){options})
optimizer = torch.optim.Adam(model.parameters(), 0.02)
"""
LOOP = """
average = {{name: weight.detach().clone() for name, weight in model.named_parameters()}}
norms = []
for epoch in nbcluster.epochs({epochs}, state=[model, optimizer]):
    if epoch == 2:
        {fault}
    norms.append(train(model, optimizer))
    for name in average:
        average[name].lerp_(sharded_weights[name].detach(), 0.5)
"""


def training(epochs=4, dropout=0.0, options="", fault="die_if_armed()"):
    weights = "sharded_weights = dict(model.named_parameters())"
    made = MAKE.format(dropout=dropout, options=options)
    return made + weights + LOOP.format(epochs=epochs, fault=fault)


def outcome(values):
    """Copies of all that `training` leaves."""
    import copy

    moments = values["optimizer"].state_dict()["state"]
    return copy.deepcopy(
        [values["model"].state_dict(), moments, values["average"], values["norms"]]
    )


def in_one_process(cells, source):
    cells.local(source)
    expected = outcome(cells)
    for name in ("model", "optimizer", "average", "norms", "sharded_weights"):
        del cells[name]
    return expected


def assert_close(actual, expected, tolerance=1e-5):
    import torch

    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_plain(model):
    import torch

    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    for module in model.modules():
        assert not type(module).__name__.startswith("FSDP")
        assert not [
            n for n, v in vars(module).items() if n.startswith(MARKS) or ("hooks" in n and v)
        ]
