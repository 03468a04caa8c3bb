"""Many short loops, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from nbcluster.protocol.spec import Limits
from nbcluster.trainer.checkpoint import policy


@pytest.mark.parametrize(("survey", "most_held"), [(0.004, 0.021), (0.02, 0.051)])
def test_beginning_a_loop_counts_but_cannot_starve_checkpoints(monkeypatch, survey, most_held):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(policy, "time", clock)
    chooser, held, saved_at = policy.CheckpointPolicy(Limits(1, 1, 1)), 0.0, []
    while clock.now < 600:
        chooser.note_surveyed(survey)
        clock.now, held = clock.now + survey + 0.4, held + survey
        if chooser.is_due(at_epoch_end=True):
            saved_at.append(clock.now)
            clock.now, held = clock.now + 0.08, held + 0.08
            chooser.note_written(saved_at[-1])
            chooser.note_stored()
    assert held / clock.now < most_held
    assert len(saved_at) >= 9
