"""The table of docs/reference/performance.md: `make bench`, or `python -m benchmarks`.

With GPUs, each worker has one, and the parts that slow a core or a link down are left out.
"""

import argparse
import os
import sys
from contextlib import ExitStack

from benchmarks import inputs, overlap, speed, unequal, wire
from benchmarks.contest import HEADER, Contest
from benchmarks.harness import all_seats

PARTS = {"speed": speed, "inputs": inputs, "unequal": unequal, "overlap": overlap}


def measure(options, seats, parts):
    def cases(known):
        return [case for case in known if case in (options.cases or known)]

    with ExitStack() as stack:
        contest = Contest(stack, seats, options.rounds, has_stock=not options.without_stock)
        for part in parts:
            PARTS[part].rows(contest, cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--cases", nargs="+", help="only these models or kinds of input")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-stock", action="store_true")
    options = parser.parse_args()
    if seats := wire.seats():
        return measure(options, seats, ["overlap"])
    seats = all_seats()
    # This process only makes inputs, and must leave the GPUs to the others.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    on_gpus = bool(seats[0].gpu)
    parts = [part for part in options.parts if not on_gpus or part in ("speed", "inputs")]
    print(f"Workers: {len(seats)}, each with {'a GPU' if on_gpus else 'a core'}.\n\n{HEADER}")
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
