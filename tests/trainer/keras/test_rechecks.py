"""How often a step is checked again."""

import random

from nbcluster.trainer.keras.rechecks import Rechecks


def test_checks_take_at_most_a_hundredth_of_the_time_and_new_shapes_go_first():
    chance, rechecks = random.Random(0), Rechecks()
    rechecks.note_check("first", 0.5)
    trained, checked = 0.0, []
    for step in range(100_000):
        shape = "rare" if step == 57_000 else "first"
        is_due = rechecks.is_due(lambda shape=shape: shape)
        rechecks.note_step(seconds := chance.uniform(0.005, 0.015))
        trained += seconds
        if is_due:
            rechecks.note_check(shape, 0.5)
            checked.append(shape)
        assert 0.5 * len(checked) <= 0.01 * trained
    assert len(checked) >= 18
    assert "rare" in checked
