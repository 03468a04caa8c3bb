"""The queue alone, on a simulated clock: `python -m benchmarks.queueing`.

Students run a cell, read the result and run the next. A few also run sweeps or wide runs. The
same day is played with first come, first served, for comparison.
"""

import argparse
import heapq
import itertools
import random
import time
from collections import defaultdict

import numpy as np

from nbcluster.cluster.scheduler.queue import FairQueue, Request

HOURS = 4
TRIALS = 200
WIDE_SHARE = 0.5
# Of each kind: users in 300, a run's seconds, and the seconds of reading before the next.
KINDS = {"cell": (290, 45, 300), "sweep": (5, 60, 600), "wide": (5, 120, 3600)}


class FirstCome(FairQueue):
    """The same sizes, in order of arrival."""

    def _order(self, now):
        return iter(self._waiting.values())


def request_of(user, kind, workers, run):
    if kind == "cell":
        return Request(run, user, user, 1, workers, takes_share=True)
    size = max(1, int(workers * WIDE_SHARE)) if kind == "wide" else 1
    return Request(run, user, user, size, size, is_trial=kind == "sweep")


def play(queue, users, workers, seed):
    chance, numbers = random.Random(seed), itertools.count()
    kinds = [kind for kind, (count, *_) in KINDS.items() for _ in range(count * users // 300 or 1)]
    kind_of = {f"user-{index}": kind for index, kind in enumerate(kinds)}
    # (when, order, user, the run that ends or None for the user's next cell, its workers)
    agenda = [(chance.uniform(0, 300), next(numbers), user, None, 0) for user in kind_of]
    heapq.heapify(agenda)
    asked, unfinished = {}, defaultdict(int)
    waits, costs = defaultdict(list), defaultdict(list)
    free, busy, before, longest_line = workers, 0, 0, 0

    def timed(name, *arguments):
        started = time.process_time()
        answer = getattr(queue, name)(*arguments)
        costs[name].append(time.process_time() - started)
        return answer

    def submit(user, now):
        queue.add(request_of(user, kind_of[user], workers, run := str(next(numbers))), now)
        asked[run] = user, now

    while agenda and agenda[0][0] < HOURS * 3600:
        now, _, user, run, size = heapq.heappop(agenda)
        busy, before = busy + (workers - free) * (now - before), now
        if run is None:
            unfinished[user] = TRIALS if kind_of[user] == "sweep" else 1
            # A sweep keeps as many trials going or in line as there are workers.
            for _ in range(min(unfinished[user], workers)):
                submit(user, now)
        else:
            queue.remove(run, now)
            free += size
            unfinished[user] -= 1
            if unfinished[user] >= workers:
                submit(user, now)
            if not unfinished[user]:
                reading = chance.expovariate(1 / KINDS[kind_of[user]][2])
                heapq.heappush(agenda, (now + reading, next(numbers), user, None, 0))
        for run, size in timed("admit", free, workers, now):
            user, since = asked.pop(run)
            free -= size
            assert free >= 0
            waits[kind_of[user]].append(now - since)
            seconds = KINDS[kind_of[user]][1] * chance.uniform(0.5, 1.5)
            heapq.heappush(agenda, (now + seconds, next(numbers), user, run, size))
        longest_line = max(longest_line, len(timed("line", now)))

    print(f"  workers busy {busy / before / workers:.0%}; longest line {longest_line}")
    for kind in KINDS:
        median, high, longest = np.percentile(waits[kind] or [np.nan], [50, 95, 100])
        left = [before - since for user, since in asked.values() if kind_of[user] == kind]
        print(
            f"  {kind:5} {len(waits[kind]):5} started; wait: median {median:.0f} s, "
            f"95th {high:.0f} s, longest {longest:.0f} s; "
            f"{len(left)} still in line, for up to {max(left, default=0):.0f} s"
        )
    for name, seconds in costs.items():
        median, high = np.percentile(seconds, [50, 99]) * 1000
        print(f"  {name}(): median {median:.2f} ms, 99th {high:.2f} ms of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--users", 300), ("--workers", 64), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    for queue in (FairQueue(), FirstCome()):
        print(f"{type(queue).__name__}: {given.users} users, {given.workers} workers, {HOURS} h")
        play(queue, given.users, given.workers, given.seed)


if __name__ == "__main__":
    main()
