"""Controls and recovery for a loop of plain JAX."""

import pytest

import nbcluster
from nbcluster.protocol.events import Checkpointed, Refused
from tests.client.stored.cells import finish, modules_named_in, result
from tests.support import PATIENCE, events_of, in_ci, notices, wait_until
from tests.trainer.backends.jax.cells import LOOPS, OPTAX, assert_close, in_one_process

pytestmark = [
    pytest.mark.backends("jax"),
    pytest.mark.timeout(600),
    pytest.mark.usefixtures("every_epoch"),
]


def is_paused(run, epoch):
    return wait_until(lambda: run.state.ended or (run.state, run.epoch) == ("paused", epoch))


@pytest.mark.parametrize("case", in_ci(["optax 0", "nnx 1", "linen 1", "explicit 0"], "linen 1"))
def test_it_trains_as_one_process_and_recovers_bit_for_bit(cells, armed, case):
    loop, lost = case.split()
    source = LOOPS[loop].format(epochs=4)
    undisturbed = result(cells.start(source))["out"]
    assert_close(undisturbed, in_one_process(cells, source))
    armed.write_text(lost)
    run = cells.start(source)
    assert_close(result(run)["out"], undisturbed, 0)
    assert f"Rank {lost} was lost" in notices(run)
    assert "from its checkpoint after epoch 2" in notices(run)
    assert "could not" not in notices(run)
    assert "Gloo" not in run.logs(0) + run.logs(1)


@pytest.mark.parametrize("case", in_ci(["optax 1", "optax 3", "nnx 1", "linen 1"], "optax 1"))
def test_it_is_resumed_on_another_number_of_workers(cells, case):
    loop, workers = case.split()
    finish(cells, LOOPS[loop].format(epochs=2), name="loop")
    source = LOOPS[loop].format(epochs=4)
    resumed = finish(cells, source, resume="loop", workers=int(workers))
    assert_close(result(resumed)["out"], in_one_process(cells, source))
    assert modules_named_in(resumed.logdir) == set()


@pytest.mark.wide
def test_a_state_of_other_shapes_is_not_resumed(cells):
    finish(cells, OPTAX.format(epochs=1), name="narrow")
    wider = OPTAX.format(epochs=2).replace("(6, 12), (12, 4)", "(6, 18), (18, 4)")
    with pytest.raises(nbcluster.ClusterError, match="no longer fits the stored run"):
        cells.start(wider, resume="narrow").result(PATIENCE)


@pytest.mark.parametrize("loop", in_ci(["optax", "nnx", "linen"], "optax", "nnx"))
def test_a_new_rate_reaches_the_state_that_the_loop_has_by_then(cells, loop):
    import jax
    from flax import nnx

    def weights():
        state = run.checkpoint()
        if loop == "nnx":
            return nnx.state(state[0], nnx.Param)
        return state[0] if loop == "optax" else state.params

    def is_saved(epoch):
        return epoch in [each.position.epochs_done for each in events_of(run, Checkpointed)]

    run = cells.start(LOOPS[loop].format(epochs=9), step=True)
    is_paused(run, 1)
    wait_until(lambda: is_saved(1))
    first = weights()
    run.step()
    is_paused(run, 2)
    wait_until(lambda: is_saved(2))
    second = weights()
    assert (jax.tree.leaves(first)[-1] != jax.tree.leaves(second)[-1]).any()
    run.set(learning_rate=0)
    run.step()
    is_paused(run, 3)
    run.stop()
    out = result(run)["out"][0]
    assert not events_of(run, Refused)
    if loop == "nnx":
        out = nnx.filter_state(out, nnx.Param)
    assert_close(out, second, 0)


FIXED = {
    "inject_hyperparams": "state = optax.adam(0.1).init(x)",
    "follows a schedule": (
        "rate = optax.linear_schedule(1, 0, 9)\n"
        "state = optax.inject_hyperparams(optax.sgd)(learning_rate=rate).init(x)"
    ),
    "different rates": "state = [optax.inject_hyperparams(optax.sgd)(r).init(x) for r in (.1, .2)]",
    "stateless_apply": (
        "(state := keras.optimizers.SGD()).build([keras.Variable(x)])\n"
        "state.stateless_apply(state.variables, [x], [x])"
    ),
}


@pytest.mark.parametrize("reason", FIXED)
def test_a_rate_that_cannot_be_set_is_refused(cells, reason):
    run = cells.start(
        FIXED[reason] + "\nfor _ in nbcluster.epochs(9, state=state): pass", step=True
    )
    is_paused(run, 1)
    run.set(learning_rate=8)
    assert reason in wait_until(lambda: events_of(run, Refused))[0].reason
    run.stop()
    result(run)


def test_a_loop_state_follows_the_names_in_the_call_and_no_others():
    from types import SimpleNamespace

    import jax.numpy as jnp

    from nbcluster.trainer.backends.jax.loop_state import LoopState

    class Holder(SimpleNamespace):
        pass

    best = frozen = jnp.zeros(1)
    holder, table, rebound = Holder(), {"a": jnp.zeros(2)}, jnp.zeros(3)
    holder.state, listed = jnp.zeros(4), [rebound]
    state = LoopState([frozen, {"of": holder.state}, table["a"], listed])
    best, holder.state, table["a"], rebound = "best", "held", "item", "rebound"
    assert state.now() == [frozen, {"of": "held"}, "item", [rebound]] != [best]
