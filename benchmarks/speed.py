"""The step time of each model, on arrays in memory."""

from benchmarks import workload


def step(model, batch=workload.BATCH, steps=None):
    steps = steps or workload.STEPS[model]
    return f"workload.step_seconds(keras, workload.build(keras, {model!r}), x, y, {batch}, {steps})"


def rows(contest, cases):
    for model in cases(workload.STEPS):
        row(contest, model)


def row(contest, model):
    times = contest.in_turn(
        # They differ by less than a shared machine's speed does from one second to the next.
        closer=4,
        ours=lambda: contest.ours(step(model)),
        limit=lambda: contest.apart(step(model, workload.BATCH // len(contest.seats))),
        one=lambda: contest.ours(step(model), workers=1),
        plain=lambda: contest.plain(step(model)),
        stock=lambda: contest.stock(step(model)),
    )
    also = f"{times.ratio('one'):.2f}x one worker, {times.ratio('plain'):.2f}x plain Keras"
    times.print_row(model.capitalize(), also)
