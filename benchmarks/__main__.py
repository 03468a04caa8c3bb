"""The tables of docs/reference/performance.md: `make bench`, or `python -m benchmarks`.

With GPUs, each worker has one, and the parts that slow a core or a link down are left out.
"""

import argparse
import os
import sys
from contextlib import ExitStack

from benchmarks import backends, inputs, overlap, speed, unequal, wire
from benchmarks.contest import HEADER, Contest
from benchmarks.harness import all_seats

PARTS = {"speed": speed, "inputs": inputs, "unequal": unequal, "overlap": overlap}
EVERY_PART = ["backends", *PARTS]


def measure(options, seats, parts):
    def cases(known):
        return [case for case in known if case in (options.cases or known)]

    with ExitStack() as stack:
        contest = Contest(stack, seats, options.rounds, has_stock=not options.without_stock)
        for part in parts:
            PARTS[part].rows(contest, cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=EVERY_PART, choices=EVERY_PART)
    parser.add_argument("--backends", nargs="+", default=backends.TITLES, choices=backends.TITLES)
    parser.add_argument("--cases", nargs="+", help="only these models or kinds of input")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-stock", action="store_true")
    options = parser.parse_args()
    if seats := wire.seats():
        return measure(options, seats, ["overlap"])
    seats = all_seats()
    on_gpus = bool(seats[0].gpu)
    print(f"Workers: {len(seats)}, each with {'a GPU' if on_gpus else 'a core'}.\n", flush=True)
    if "backends" in options.parts:
        backends.table(options)
    # This process only makes inputs, and must leave the GPUs to the others.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    fitting = ("speed", "inputs") if on_gpus else PARTS
    if parts := [part for part in options.parts if part in fitting]:
        print(f"\n{HEADER}")
    if here := [part for part in parts if part != "overlap"]:
        measure(options, seats, here)
    if "overlap" in parts and os.geteuid():
        print("\nThe rows for a capped link need root.")
    elif "overlap" in parts:
        sys.stdout.flush()
        wire.run_inside("-m", "benchmarks", *sys.argv[1:])
    return None


if __name__ == "__main__":
    main()
