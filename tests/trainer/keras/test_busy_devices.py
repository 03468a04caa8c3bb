"""What would leave a GPU idle, counted on logical devices."""

import numpy as np
import pytest

from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process

FIT = """
    x, y = np.tile(x[:100], (8, 1)), np.tile(y[:100], 8)
    model = classifier(steps_per_execution={steps})
    out = fit(model, {data}, callbacks=[{callbacks}], epochs=1, verbose=2, **{batch})
    out["test"] = model.evaluate(x, y, batch_size=8, verbose=0)
"""
# Each call of a step's graph with its inputs, each read of a step's outputs, and each batch's copy.
WATCH = """
    import contextlib, threading
    from unittest import mock
    from nbcluster.trainer.backends.tensorflow import placing, traces
    from nbcluster.trainer.keras import executions

    calls, reads, copiers, stack = [], [], [], contextlib.ExitStack()

    def watch(owner, name, note):
        original = getattr(owner, name)
        watched = lambda *args: (note(*args), original(*args))[1]
        stack.enter_context(mock.patch.object(owner, name, watched))

    def note_call(graph, arguments):
        header, *leaves = tf.nest.flatten(arguments)
        calls.append([(leaf.backing_device[-5:], len(leaf)) for leaf in leaves])

    watch(traces, "_call", note_call)
    watch(tf.constant(0).__class__, "_numpy", lambda t: reads.append(t.dtype == tf.float64))
    watch(placing.Placer, "_copy", lambda *_: copiers.append(threading.current_thread().name))
    # So that the count does not depend on this machine's speed.
    stack.enter_context(mock.patch.object(executions, "AHEAD_SECONDS", 1e9))
    with stack:
{fit}
    out = out, calls, sum(reads), copiers.count("MainThread")
"""


def watched(cells, steps=1, data="x, y", callbacks=""):
    """100 steps of training and 100 of testing, on two ranks with two devices each."""
    batch = {"batch_size": 8} if data == "x, y" else {}
    fit = FIT.format(steps=steps, data=data, callbacks=callbacks, batch=batch)
    run = on_cluster(cells, WATCH.format(fit=fit.replace("\n", "\n    ")), devices=2)
    wanted = on_one_process(fit)
    found, *counts = run.result()["out"]
    assert_close(found, wanted)
    return run, *counts


def test_the_host_runs_ahead_and_each_device_gets_only_its_rows_beforehand(cells):
    run, calls, reads, late_copies = watched(
        cells, callbacks="keras.callbacks.EarlyStopping('loss')"
    )
    assert calls == [[("CPU:0", 2)] * 2 + [("CPU:1", 2)] * 2] * 200
    # After steps 1, 33, 65, 97 and 100.
    assert (reads, late_copies) == (2 * 5, 2)
    assert [step for step, _ in run.scalars["train/batch_loss"]] == list(range(1, 101))


@pytest.mark.parametrize("data", ["x, y", pytest.param("pairs(8)", marks=pytest.mark.wide)])
def test_an_execution_is_one_call(cells, data):
    _, calls, reads, late_copies = watched(cells, steps=8, data=data)
    # Twelve of eight steps, and the last four steps by themselves.
    assert [len(inputs) // 4 for inputs in calls] == ([8] * 12 + [1] * 4) * 2
    assert (reads, late_copies) == (2 * 4, 2 * 8)


@pytest.mark.wide
def test_a_callback_that_looks_at_each_step_finds_the_model_as_that_step_left_it(cells):
    stop = "lambda step, logs: setattr(model, 'stop_training', step == 6)"
    _, calls, reads, _ = watched(
        cells, callbacks=f"keras.callbacks.LambdaCallback(on_train_batch_end={stop})"
    )
    assert (len(calls), reads) == (7 + 100, 7 + 5)


@pytest.mark.parametrize("devices", [2, pytest.param(1, marks=pytest.mark.wide)])
def test_a_short_last_batch_in_an_execution_keeps_its_own_weight(cells, devices):
    # With open shapes, the first rank's rows look alike in batches of eight and of seven.
    body = "out = fit(classifier(steps_per_execution=4), x[:63], y[:63], batch_size=8)"
    assert_parity(cells, body, devices=devices, balance=True)


@pytest.mark.wide
def test_one_rank_alone_may_have_a_callback_for_each_step(cells):
    body = """
        import nbcluster
        is_chief = not tf.distribute.has_strategy() or nbcluster.rank() == 0
        out = fit(classifier(), x, y, callbacks=[keras.callbacks.TerminateOnNaN()] * is_chief)
    """
    assert_parity(cells, body, devices=2)


def test_large_batches_are_launched_in_smaller_groups():
    from nbcluster.trainer.keras.prefetch import drawn_ahead
    from nbcluster.trainer.keras.seam import Batch

    def failing_after(count, side):
        yield from (Batch(64, lambda *_: np.zeros((1, side, side)), list) for _ in range(count))
        raise OSError("unreadable")

    for side, together in {28: 12, 320: 4, 2000: 1}.items():
        batches = drawn_ahead(failing_after(20, side), steps=12, replicas=2)
        assert [next(batches).together for _ in range(20)] == [together] * 20
        with pytest.raises(OSError, match="unreadable"):
            next(batches)
