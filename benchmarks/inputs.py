"""An input-bound fit for each kind of pipeline. The limit's processes each have their own files."""

import contextlib
import sys
import tempfile

from benchmarks import input_kinds

IMAGES = 2048


def rows(contest, cases):
    whole, part = (contest.stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
    input_kinds.write(whole, IMAGES)
    input_kinds.write(part, IMAGES // len(contest.seats))
    for kind in cases(input_kinds.KINDS):
        row(contest, kind, whole, part)


def row(contest, kind, whole, part):
    import keras
    import tensorflow as tf

    def step(data, batch=input_kinds.BATCH):
        return f"input_kinds.step_seconds(tf, keras, {data}, {batch})"

    def made(folder, batch=input_kinds.BATCH):
        return step(f"input_kinds.dataset(tf, keras, {kind!r}, {folder!r}, {batch})", batch)

    ours, names = made(whole), {}
    if kind == "plain cell":
        with contextlib.redirect_stdout(sys.stderr):
            ours, names = step("data"), {"data": input_kinds.dataset(tf, keras, kind, whole)}
    times = contest.in_turn(
        ours=lambda: contest.ours(ours, names),
        one=lambda: contest.ours(ours, names, workers=1),
        limit=lambda: contest.apart(made(part, input_kinds.BATCH // len(contest.seats))),
        stock=lambda: contest.stock(made(whole)),
    )
    times.print_row(f"Input: {kind}", f"{times.ratio('one'):.2f}x one worker")
