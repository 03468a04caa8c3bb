"""A PyTorch loop, resumed and forked."""

import pytest

import nbcluster
from tests.client.stored.cells import finish, modules_named_in, result

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("every_epoch")]

LOOP = """
torch.manual_seed(0)
data = TensorDataset(x := torch.randn(32, 4), x.sum(1, keepdim=True))
loader = DataLoader(data, batch_size=4, sampler=(sampler := DistributedSampler(data)))
model = DDP(nn.Sequential(nn.Linear(4, {units}), nn.Dropout(0.2), nn.Linear({units}, 1)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in nbcluster.epochs({epochs}, state=[model, optimizer]):
    sampler.set_epoch(epoch)
    if epoch == {change}:
        optimizer.param_groups[0]["lr"] = 0.1
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
"""


def loop(epochs, units=8, change=None):
    return LOOP.format(epochs=epochs, units=units, change=change)


def test_it_is_resumed_and_forked_exactly_and_opens_with_torch_alone(cells):
    torch = cells["torch"]

    def assert_equal(weights, run):
        torch.testing.assert_close(weights, result(run)["model"].state_dict(), rtol=0, atol=0)

    finish(cells, loop(2), name="short", seed=1)
    with pytest.raises(
        nbcluster.RemoteError, match=r"has Linear with weights \(9, 4\), \(9,\), wh"
    ):
        result(cells.start(loop(4, units=9), resume="short"))
    resumed = finish(cells, loop(4), resume="short")
    (file,) = resumed.logdir.glob("nbcluster-*/weights/epoch-0004.pt")
    assert_equal(torch.load(file, weights_only=True), unbroken := cells.start(loop(4), seed=1))
    assert_equal(nbcluster.load("short").checkpoint().state_dict(), unbroken)
    fork = resumed.fork(1, learning_rate=0.1)
    assert_equal(result(fork)["model"].state_dict(), cells.start(loop(4, change=1), seed=1))
    assert modules_named_in(resumed.logdir) == set()


SCHEDULED = """
optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max={0})
for epoch in nbcluster.epochs({0}, state=[optimizer, scheduler]):
    (weight * x).sum().backward()
    optimizer.step()
    scheduler.step()
"""


def test_another_schedule_and_other_small_tensors_are_refused(cells):
    """The checkpoint has both, and would put its own in their place."""
    cells.local("x = torch.ones(100)")
    finish(cells, SCHEDULED.format(2))
    cells["x"][-1] = 2
    with pytest.raises(nbcluster.RemoteError, match=r"\(T_max=4.*T_max=2.*`x` has other values"):
        result(cells.start(SCHEDULED.format(4), resume=True))
