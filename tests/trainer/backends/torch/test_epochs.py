"""Controls and recovery for a PyTorch loop."""

import time

import pytest

from nbcluster.protocol.events import Checkpointed, Refused
from tests.support import PATIENCE, events_of, notices, wait_until

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

STEERED = """
import datetime
dist.init_process_group(timeout=datetime.timedelta(seconds=0.1))
model = DDP(nn.Linear(2, 1))
groups = [{"params": [model.module.weight]}, {"params": [model.module.bias], "lr": 0.05}]
optimizer = torch.optim.SGD(groups, 0.5)
scheduler = SCHEDULER
rates = []
for epoch in nbcluster.epochs(100, state=[model, optimizer, scheduler]):
    model(torch.ones(2)).backward()
    optimizer.step()
    scheduler.step()
    rates.append(gathered([group["lr"] for group in optimizer.param_groups]))
"""


def is_paused(run, epoch):
    return wait_until(lambda: run.state.ended or (run.state, run.epoch) == ("paused", epoch))


def test_pause_learning_rate_and_stop(cells):
    source = STEERED.replace("SCHEDULER", "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)")
    run = cells.start(source, step=True)
    is_paused(run, 1)
    # Past the cell's own timeout, and past the watch for ranks that have diverged.
    began = time.monotonic()
    wait_until(lambda: run.state != "paused" or time.monotonic() - began > 4)
    run.set(learning_rate=8)
    run.step()
    is_paused(run, 2)
    wait_until(lambda: events_of(run, Checkpointed))
    assert type(run.checkpoint()).__name__ == "Linear"
    run.stop()
    cells.finish(run)
    assert run.state == "stopped"
    assert cells["rates"] == [[[0.25, 0.025]] * 2, [[4, 0.4]] * 2]


def test_a_rate_that_the_scheduler_would_overwrite_is_refused(cells):
    source = STEERED.replace("SCHEDULER", "torch.optim.lr_scheduler.LambdaLR(optimizer, bool)")
    run = cells.start(source, step=True)
    is_paused(run, 1)
    run.set(learning_rate=8)
    assert "LambdaLR would set it back" in wait_until(lambda: events_of(run, Refused))[0].reason
    run.stop()
    cells.finish(run)


RECOVERED = """
import random, signal
from torch.utils.tensorboard import SummaryWriter

class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(4) + random.random(), target

def main():
    data = Noisy(x := torch.randn(48, 4), x @ torch.arange(4.0)[:, None])
    net = nn.Sequential(
        nn.Linear(4, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 17), nn.Linear(17, 1)
    )
    model, average = DDP(net), torch.optim.swa_utils.AveragedModel(net)
    sampler, noise = DistributedSampler(data), torch.Generator().manual_seed(dist.get_rank())
    loader = DataLoader(data, 4, sampler=sampler, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6 * len(loader))
    scaler, writer = torch.amp.GradScaler("cpu", growth_interval=3), SummaryWriter()
    shift = torch.zeros(1, requires_grad=True)
    alone = torch.optim.Adagrad([shift])
    losses, total, step, late = [], torch.zeros(()), 0, None
    for epoch in nbcluster.epochs(6, state=[model, optimizer, scheduler]):
        sampler.set_epoch(sampler.epoch + 1)
        net[2].p *= 0.9
        late = late or torch.optim.SGD(net[3].parameters(), 0.001, momentum=0.9)
        for inputs, targets in loader:
            if epoch == 3 and dist.get_rank() == 1 and os.path.exists(armed):
                wait_for_checkpoint()
            inputs = inputs + 0.01 * torch.randn(4, generator=noise) + 0.01 * torch.rand(())
            loss = nn.functional.mse_loss(model(inputs) + shift, targets)
            scaler.scale(loss).backward()
            # Gradients are carried over the end of an epoch.
            if (step := step + 1) % 5 == 0:
                scaler.step(optimizer)
                late.step()
                alone.step()
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
            total += loss.detach()
            losses.append(loss.item())
            writer.add_scalar("loss", loss, step)
        average.update_parameters(net)
        if dist.get_rank() == 0:
            torch.save(epoch, "epoch.pt")
        dist.barrier()
        assert torch.load("epoch.pt") == epoch
        print("epoch", epoch)
    tensors = net.state_dict(), average.state_dict(), optimizer.state_dict()["state"], total
    return gathered((tensors, losses, scaler.get_scale(), scheduler.get_last_lr(), torch.rand(1)))

def wait_for_checkpoint():
    import time
    while not os.path.getsize(armed):
        time.sleep(0.01)
    os.remove(armed)
    os.kill(os.getpid(), signal.SIGKILL)

state = main()
"""


def test_a_run_that_loses_a_trainer_ends_bit_for_bit_the_same(cells, tmp_path, every_epoch):
    """On three ranks, where the order of a sum shows in its bits."""
    import torch

    from nbcluster.protocol.events import Checkpointed

    cells["armed"] = str(armed := tmp_path / "armed")
    undisturbed = cells.remote(RECOVERED, workers=3, seed=5)
    expected = cells.pop("state")
    armed.touch()
    run = cells.start(RECOVERED, workers=3, seed=5)
    wait_until(lambda: 3 in [saved.position.epochs_done for saved in events_of(run, Checkpointed)])
    armed.write_text("now")
    run.result(3 * PATIENCE)
    cells.finish(run)
    assert "Rank 1 was lost" in notices(run)
    assert "after epoch 3" in notices(run)
    assert len(notices(run).splitlines()) == 1
    assert run.logs().count("epoch 0") == 1
    torch.testing.assert_close(cells["state"], expected, rtol=0, atol=0)
    assert run.scalars == undisturbed.scalars
