"""`--balance` against an even split, while two busy processes share the second worker's core."""

import subprocess
import sys
from contextlib import ExitStack

from benchmarks import speed

BATCH = 512
STEPS = {"conv": 12, "transformer": 8}


def rows(contest, cases):
    for model in cases(STEPS):
        row(contest, model)


def row(contest, model):
    def step(batch=BATCH):
        return speed.step(model, batch, STEPS[model])

    # Before the busy processes, which would only slow the rivals' imports down.
    contest.start_rivals()
    unhindered = contest.ours(step())
    with ExitStack() as stack:
        cores = ",".join(map(str, contest.seats[1].cores))
        busy = ["taskset", "-c", cores, sys.executable, "-c", "while True: pass"]
        for _ in range(2):
            # Linux may share a core between sessions first, and only then between their threads.
            stack.callback(stack.enter_context(subprocess.Popen(busy, start_new_session=True)).kill)
        times = contest.in_turn(
            ours=lambda: contest.ours(step(), balance=True),
            even=lambda: contest.ours(step()),
            limit=lambda: contest.apart(step(BATCH * 3 // 4), step(BATCH // 4)),
            stock=lambda: contest.stock(step()),
        )
    times["unhindered"] = dict.fromkeys(times["even"], unhindered)
    slow = f"one worker {times.ratio('even', 'unhindered'):.1f} times as slow"
    times.print_row(
        f"`--balance`: {model}", f"{times.ratio('even'):.2f}x an even split, with {slow}"
    )
