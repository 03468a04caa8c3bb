"""What a cell finds ready, and ranks that do not do the same."""

import dask.config
import pytest

import nbcluster
from tests.client.stored.cells import result
from tests.support import PATIENCE, in_ci, notices

pytestmark = pytest.mark.backends("jax")

SUM = "total = float(spread(x, 'all').sum())"


def test_all_devices_are_ready_and_a_scripts_own_start_is_harmless(cells):
    source = """
    jax.distributed.initialize()
    seen = jax.process_count(), jax.device_count(), jax.local_device_count()
    total = jax.pmap(lambda one: jax.lax.psum(one, "all"), "all")(np.ones(2))
    jax.distributed.shutdown()
    """
    with dask.config.set({"nbcluster.cpu-devices": 2}):
        run = cells.remote(source)
    assert cells["seen"] == (2, 4, 2)
    assert cells["total"].tolist() == [4, 4]
    assert (run.logs(0), run.logs(1), notices(run)) == ("", "", "")


@pytest.mark.wide
def test_a_run_that_asks_for_a_tpu_does_not_take_the_cpu(cells):
    with pytest.raises(nbcluster.RemoteError, match="needs a TPU, but JAX finds none on"):
        cells.remote("jax.devices()", strategy="tpu")


ALONE = {
    # It has run on all ranks before, so JAX would take its shortcut.
    "a program": "print(split.sum())",
    "NumPy": "print(np.asarray(split))",
    "compiled ahead": "print(compiled(split))",
}


@pytest.mark.parametrize("case", in_ci(ALONE, "a program"))
def test_a_collective_on_one_rank_fails_with_its_line_and_spoils_no_later_cell(cells, case):
    source = f"""
    split = spread(x, "all")
    compiled = jax.jit(jnp.max).lower(split).compile()
    split.sum(), split.sum(), compiled(split), compiled(split)
    if nbcluster.rank() == 1:
        {ALONE[case]}
    """
    with pytest.raises(nbcluster.ClusterError, match="needs all ranks") as raised:
        cells.remote(source)
    assert ALONE[case] in str(raised.value)
    cells.remote(SUM)
    assert cells["total"] == pytest.approx(cells["x"].sum(), abs=1e-4)


@pytest.mark.wide
def test_unlike_programs_of_one_size_do_not_mix_their_data(cells):
    source = """
    split = spread(x, "all")
    wrong = float(jnp.max(split) if nbcluster.rank() else jnp.min(split))
    """
    with pytest.raises(nbcluster.ClusterError, match="is in a different one"):
        cells.start(source).result(PATIENCE)


def test_one_rank_may_use_what_needs_no_other(cells):
    source = """
    split = spread(x, "all")
    total = split.sum()
    if nbcluster.rank() == 0:
        print(split, f"{total / 2:.3f}", (split * 2).shape)
    whole = np.asarray(split)
    """
    run = cells.remote(source)
    assert f"{cells['x'].sum() / 2:.3f} (24, 6)" in run.logs()
    assert (cells["whole"] == cells["x"]).all()


@pytest.mark.wide
def test_a_part_of_the_mesh_may_first_meet_after_gloos_timeout(cells):
    source = """
    import time
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))
    split = jax.device_put(x, NamedSharding(mesh, P("rows", "columns")))
    time.sleep(45 * nbcluster.rank())
    sums = split.sum(0)
    """
    with dask.config.set({"nbcluster.cpu-devices": 2}):
        run = cells.start(source)
    assert result(run)["sums"].tolist() == pytest.approx(cells["x"].sum(0), abs=1e-4)
    assert "lost" not in notices(run)


def test_ranks_that_each_train_a_copy_are_told(cells):
    source = "gradient = jax.grad(lambda w: (ROWS * w).sum())(1.0)"
    assert "gradients by itself" in notices(cells.remote(source.replace("ROWS", "x")))
    shared = "def main(rows):\n    " + source + "\nmain(spread(x, 'all'))"
    assert notices(cells.remote(shared.replace("ROWS", "rows"))) == ""
