"""The step time of each model under each of Keras's back ends.

A process has one back end, so each is measured by a process of its own.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from benchmarks import workload
from benchmarks.contest import Contest
from benchmarks.harness import all_seats
from benchmarks.speed import step

TITLES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}


def table(options):
    models = [model for model in workload.STEPS if model in (options.cases or workload.STEPS)]
    columns = {}
    for backend in options.backends:
        command = [sys.executable, "-m", "benchmarks.backends", str(options.rounds), *models]
        variables = os.environ | {"KERAS_BACKEND": backend}
        # `run` would kill it at an interrupt, before it has ended its workers.
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as child:
            found = columns[TITLES[backend]] = {}
            for model, line in zip(models, child.stdout, strict=True):
                found[model] = line.strip()
                print(f"{TITLES[backend]}, {model}: {found[model]}", file=sys.stderr, flush=True)
    print(f"| Model | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for model in models:
        print(f"| {model.capitalize()} | {' | '.join(each[model] for each in columns.values())} |")


def cell(contest, model):
    rows = workload.BATCH // len(contest.seats)
    # The others' own training is so far behind that fewer steps show it.
    steps = workload.STEPS[model] // (1 if contest.backend == "torch" else 4)
    own_rows = step(model, rows)
    # Given arrays, TensorFlow's shares out each batch. The others' take a process's own rows.
    theirs = step(model, workload.BATCH if contest.backend == "tensorflow" else rows, steps)
    times = contest.in_turn(
        closer=2,
        ours=lambda: contest.ours(step(model)),
        limit=lambda: contest.apart(own_rows),
        own=lambda: contest.stock(theirs),
    )
    return (
        f"{1000 * median(times['ours'].values()):.1f} ms, {times.ratio('own'):.2f}x its own, "
        f"{times.ratio('limit'):.0%} of the limit"
    )


def main(rounds, *models):
    seats = all_seats()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    with ExitStack() as stack:
        contest = Contest(stack, seats, int(rounds))
        for model in models:
            print(cell(contest, model), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
