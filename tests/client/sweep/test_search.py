"""The search, with curves made up on the spot. No cluster."""

import math
import statistics
from array import array

import pytest

from nbcluster.client.run.record import Series
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.plans import Search
from nbcluster.client.sweep.values import read_space


def search(*sweeps, trials=30, seed=0, maximize=False):
    return Search(read_space(list(sweeps)), Metric("m", maximize), trials, seed)


def curve(*values):
    return Series(array("q", range(len(values))), array("d", values))


@pytest.mark.parametrize("maximize", [False, True])
def test_later_trials_are_better_than_the_first_random_ones(maximize):
    plan, scores = search("lr=log:1e-6:1.0", "shape=(1,),(2, 3)", maximize=maximize), []
    for trial in range(1, 31):
        params = plan.propose()
        assert 1e-6 <= params["lr"] <= 1
        assert params["shape"] in [(1,), (2, 3)]
        scores.append(abs(math.log10(params["lr"]) + 4))
        plan.learn(trial, scores[-1], cut_short=False)
    assert (statistics.median(scores[10:]) > statistics.median(scores[:10])) == maximize


def test_the_seed_decides_the_proposals():
    first, again, other = (search("x=0.0:1.0", seed=seed).propose() for seed in (1, 1, 2**32 - 1))
    assert first == again != other


def test_no_values_are_tried_twice():
    plan, seen = search("n=1:4", "act=a,b,c", trials=12), set()
    for trial in range(1, 13):
        params = plan.propose()
        seen.add((params["n"], params["act"]))
        plan.learn(trial, params["n"], cut_short=False)
    assert seen == {(n, act) for n in (1, 2, 3, 4) for act in "abc"}


def test_a_trial_is_hopeless_once_it_trails_enough_others():
    plan = search("x=0.0:1.0", maximize=True)
    for trial, level in enumerate([0.9, 0.8, 0.1], 1):
        plan.propose()
        assert not plan.is_hopeless(trial, curve(level, level, level))
        plan.learn(trial, level, cut_short=False)
    for _ in range(3):
        plan.propose()
    assert not plan.is_hopeless(4, curve(0.2))
    assert plan.is_hopeless(4, curve(0.2, 0.3))
    assert not plan.is_hopeless(5, curve(0.2, 0.85))
    assert plan.is_hopeless(6, curve(math.nan))


def test_failed_and_diverged_trials_do_not_end_the_search():
    plan = search("x=0.0:1.0", trials=9)
    for trial, value in enumerate([None, math.nan, math.inf, 1.0] * 2, 1):
        plan.propose()
        plan.learn(trial, value, cut_short=False)
    assert 0 <= plan.propose()["x"] <= 1
