"""A link capped so that the exchange takes as long as the computing. The limit is the longer."""

from statistics import median

from benchmarks import speed, wire, workload

STEPS = {"conv": 40, "transformer": 30}
# Of an Ethernet frame.
PAYLOAD_SHARE = 1448 / 1514


def exchange_seconds(tf, numbers):
    import time

    import numpy as np

    gang = tf.distribute.get_strategy().extended.context.gang
    gang.sum_ranks(values := np.ones(numbers, "float32"))
    began = time.perf_counter()
    for _ in range(10):
        gang.sum_ranks(values)
    return (time.perf_counter() - began) / 10


def rows(contest, cases):
    for model in cases(STEPS):
        row(contest, model)


def row(contest, model):
    whole, half = (speed.step(model, workload.BATCH // n, STEPS[model]) for n in (1, 2))
    numbers = contest.ours(f"workload.build(keras, {model!r}).count_params()")
    rate = 32 * numbers / PAYLOAD_SHARE / median(contest.apart(half) for _ in range(5))
    names = {"exchange_seconds": exchange_seconds}
    # With a larger burst, the link would save up its idle time.
    wire.cap(contest.seats, rate, burst="4kb")
    times = contest.in_turn(
        ours=lambda: contest.ours(whole),
        compute=lambda: contest.apart(half),
        exchange=lambda: contest.ours(f"exchange_seconds(tf, {numbers})", names),
        stock=lambda: contest.stock(whole),
    )
    wire.cap(contest.seats, None)
    times["limit"] = {n: max(each, times["exchange"][n]) for n, each in times["compute"].items()}
    also = (
        f"{times.ratio('ours', 'limit'):.2f} times the longer; the exchange alone takes "
        f"{times.ratio('exchange', 'compute'):.2f} times the computing"
    )
    times.print_row(f"{model.capitalize()} at {rate / 1e6:.0f} Mbit/s", also)
