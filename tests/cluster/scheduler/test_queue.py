"""Who goes next on a shared cluster, and on how many workers."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcluster.cluster.scheduler.queue import (
    FORGET_SECONDS,
    HALF_LIFE_SECONDS,
    OVERDUE_SECONDS,
    FairQueue,
    Request,
)

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


class Room:
    """A queue with its workers and clock. A run named ana1 is user ana's."""

    def __init__(self, total):
        self.queue, self.total, self.now = FairQueue(), total, 0
        self.running = {}

    def add(self, run, fewest=1, most=None, kernel="", share=False, trial=False):
        user = run.rstrip("0123456789")
        most = most or (1000 if share else fewest)
        self.queue.add(Request(run, user, user + kernel, fewest, most, share, trial), self.now)

    def admit(self):
        free = self.total - sum(self.running.values())
        started = dict(self.queue.admit(free, self.total, self.now))
        self.running |= started
        return started

    def submit(self, run, *arguments, **keywords):
        self.add(run, *arguments, **keywords)
        return self.admit()

    def end(self, run, after=0):
        self.now += after
        self.running.pop(run, None)
        self.queue.remove(run, self.now)
        return self.admit()

    @property
    def line(self):
        return self.queue.line(self.now)


def test_equals_go_in_order_of_arrival():
    room = Room(1)
    for run in ("dan1", "cy1", "ana1", "bo1"):
        room.submit(run)
    assert room.line == ["cy1", "ana1", "bo1"]


def test_the_lighter_user_goes_first_until_the_use_has_faded():
    room = Room(1)
    room.submit("ana1")
    room.end("ana1", after=300)
    room.submit("bo1")
    room.end("bo1", after=30)
    for run in ("cy1", "ana2", "bo2", "dan1"):
        room.submit(run)
    assert room.line == ["dan1", "bo2", "ana2"]

    for run in ("dan1", "bo2", "ana2", "cy1"):
        room.end(run)
    room.now += 6 * HALF_LIFE_SECONDS
    room.submit("bo3")
    room.end("bo3", after=30)
    for run in ("cy2", "bo4", "ana3"):
        room.submit(run)
    assert room.line == ["ana3", "bo4"]


def test_notebooks_under_one_login_take_turns_and_gain_nothing_over_other_users():
    room = Room(1)
    room.submit("cy1")
    for number, kernel in enumerate("aaabbc"):
        room.submit(f"lab{number}", kernel=kernel)
    room.submit("bo1")
    room.submit("bo2")
    assert room.line == ["lab0", "bo1", "lab3", "bo2", "lab5", "lab1", "lab4", "lab2"]


def test_a_newcomer_goes_before_the_rest_of_a_sweep():
    room = Room(2)
    for number in range(50):
        room.submit(f"ana{number}")
    room.submit("bo1")
    assert room.line[0] == "bo1"
    assert room.end("ana0", after=5) == {"bo1": 1}


def test_two_sweeps_divide_the_workers():
    room = Room(8)
    for user, number in itertools.product(("ana", "bo"), range(20)):
        room.add(f"{user}{number}")
    assert Counter(run[0] for run in room.admit()) == {"a": 4, "b": 4}


def test_once_workers_stand_idle_for_a_wide_run_nobody_overtakes_it():
    room = Room(3)
    room.submit("ana1", 3)
    room.end("ana1", after=600)
    room.submit("bo1")
    assert room.submit("ana2", 3) == room.submit("cy1") == {}
    assert room.line == ["ana2", "cy1"]
    assert room.end("bo1", after=10) == {"ana2": 3}


def test_giving_up_a_wide_run_frees_the_line():
    room = Room(2)
    for run, workers in (("ana1", 1), ("bo1", 2), ("cy1", 1)):
        room.submit(run, workers)
    assert room.end("bo1") == {"cy1": 1}


def test_a_run_wider_than_the_cluster_waits_aside_until_it_fits():
    room = Room(3)
    room.submit("cy1")
    room.submit("ana1", 3)
    room.total = 2
    assert room.submit("ana2") == {"ana2": 1}
    room.submit("bo1")
    assert room.line == ["bo1", "ana1"]
    room.total = 6
    assert room.admit() == {"bo1": 1, "ana1": 3}


def test_a_share_is_of_the_users_who_wait_or_run_and_then_of_their_notebooks():
    room = Room(12)
    assert room.submit("ana1", share=True) == {"ana1": 12}
    room.submit("bo1", share=True)
    room.submit("cy1", share=True, kernel="a")
    room.submit("cy2", share=True, kernel="b")
    assert room.end("ana1", after=1) == {"bo1": 6, "cy1": 3, "cy2": 3}


def test_a_share_is_at_least_one_worker_and_at_most_the_limit():
    room = Room(2)
    assert room.submit("ana1", most=1, share=True) == {"ana1": 1}
    room.add("bo1", share=True)
    room.add("cy1", share=True)
    assert room.admit() == {"bo1": 1}


def test_a_share_is_gathered_from_a_sweep_but_not_awaited_from_a_long_run():
    room = Room(4)
    # A sweep submits its next trial only when one has ended.
    for number in range(4):
        room.submit(f"ana{number}", trial=True)
    room.submit("bo1", share=True)
    assert room.end("ana0") == room.submit("ana4", trial=True) == {}
    assert room.end("ana1") == {"bo1": 2}

    room = Room(4)
    room.submit("ana1", 3)
    assert room.submit("bo1", share=True) == {"bo1": 1}


def test_a_notebook_that_is_alone_waits_for_all_the_workers():
    room = Room(3)
    room.submit("ana1")
    assert room.submit("ana2", share=True) == {}
    assert room.end("ana1") == {"ana2": 3}


def test_a_range_takes_what_is_free_but_only_its_share_while_others_wait():
    room = Room(8)
    assert room.submit("ana1", 2, 20) == {"ana1": 8}
    room.submit("bo1", 2, 20)
    room.submit("cy1", 3)
    assert room.end("ana1") == {"bo1": 4, "cy1": 3}


def test_a_resized_run_is_charged_for_what_it_holds():
    room = Room(4)
    room.submit("ana1", 3)
    room.submit("bo1", 1, 4)
    room.queue.resize("ana1", 1, 0)
    room.queue.resize("bo1", 3, 0)
    room.add("bo2")
    room.add("ana2")
    assert room.line == ["ana2", "bo2"]


def test_those_who_have_long_gone_are_forgotten():
    room = Room(2)
    room.submit("ana1")
    room.queue.resize("ana1", 0, 0)
    room.submit("bo1")
    room.end("bo1", after=1)
    room.now += FORGET_SECONDS + 1
    room.submit("cy1")
    assert set(room.queue._users) == {"ana", "cy"}


_requests = st.tuples(
    st.sampled_from(["ana", "bo", "cy"]),
    st.sampled_from("ab"),
    st.integers(1, 7),
    st.integers(0, 3),
    st.booleans(),
)
_steps = st.lists(st.tuples(_requests | st.integers(0, 50), st.integers(0, 900)), max_size=60)


@seeded
@given(total=st.integers(1, 6), steps=_steps)
def test_any_history_starts_the_front_of_the_line_within_bounds_and_drains(total, steps):
    room, asked, waiting = Room(total), {}, set()

    def admit():
        room.queue.admit(0, total, room.now)
        line = room.line
        assert sorted(line) == sorted(waiting)
        started = room.admit()
        assert list(started) == line[: len(started)]
        assert sum(room.running.values()) <= total
        assert all(asked[run][0] <= size <= asked[run][1] for run, size in started.items())
        waiting.difference_update(started)

    def end(run):
        room.running.pop(run, None)
        waiting.discard(run)
        room.queue.remove(run, room.now)

    for number, (step, seconds) in enumerate(steps):
        room.now += seconds
        if isinstance(step, tuple):
            user, kernel, fewest, more, share = step
            asked[run := f"{user}{number}"] = (fewest, fewest + more)
            waiting.add(run)
            room.add(run, fewest, fewest + more, kernel, share)
        elif live := sorted(waiting | set(room.running)):
            end(live[step % len(live)])
        admit()
    while room.running:
        end(next(iter(room.running)))
        admit()
    assert all(asked[run][0] > total for run in waiting)


@seeded
@given(random=st.randoms(use_true_random=True), others=st.integers(2, 30))
def test_a_heavy_user_s_wide_run_starts_however_many_light_ones_keep_coming(random, others):
    room, numbers, longest = Room(6), itertools.count(), 60
    room.submit("ana1", 3)
    ends = {}

    def note(started):
        ends.update({run: room.now + random.uniform(1, longest) for run in started})

    for other in range(others):
        note(room.submit(f"u{other}x{next(numbers)}"))
    note(room.submit("ana2", 3))
    while "ana2" not in room.running:
        run = min(ends, key=ends.get)
        room.now = ends.pop(run)
        room.add(f"{run.partition('x')[0]}x{next(numbers)}")
        note(room.end(run))
        assert room.now <= OVERDUE_SECONDS + 2 * longest


@pytest.mark.parametrize("seconds", [(10, 10, 10), (5, 20, 60)])
def test_users_who_always_wait_get_equal_time_whatever_the_length_of_their_runs(seconds):
    room, numbers = Room(2), itertools.count()
    length, used, ends = dict(zip("abc", seconds, strict=True)), Counter(), {}
    for user in "abcabcabc":
        room.add(f"{user}{next(numbers)}")
    started = room.admit()
    while room.now < 7200:
        ends |= {run: room.now + length[run[0]] for run in started}
        run = min(ends, key=ends.get)
        used[run[0]] += length[run[0]]
        room.add(f"{run[0]}{next(numbers)}")
        started = room.end(run, after=ends.pop(run) - room.now)
    assert min(used.values()) > 0.9 * max(used.values())
