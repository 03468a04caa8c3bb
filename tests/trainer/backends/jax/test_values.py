"""JAX's values, on the way there and back."""

import dask.config
import numpy as np
import pytest

import nbcluster
from nbcluster import RemoteError
from nbcluster.shipping.remote_values import RemoteValue
from tests.support import notices
from tests.trainer.backends.jax.cells import NNX, NNX_MODEL, assert_close, in_one_process

pytestmark = pytest.mark.backends("jax")


def test_arrays_keys_and_jitted_functions_go_there_and_back(cells):
    import jax

    cells.local("""
    scale, keys = jnp.asarray(2.0), jax.random.split(jax.random.key(1, impl="rbg"))
    half, scaled = jnp.asarray(x, "bfloat16"), jax.jit(lambda a, n: a * scale * n, static_argnums=1)
    table, activation = {"kept": jnp.ones(2)}, jax.nn.relu
    """)
    run = cells.remote("""
    class Box:
        pass
    box = Box()
    box.inside = {"split": spread(scaled(half, 2), "all"), "none": jnp.zeros((0, 3))}
    table["columns"] = twice = spread(x, None, "all")
    weak, folded, same = jnp.full(3, 0.5), jax.random.fold_in(keys[1], 3), activation
    shifted = jax.jit(lambda a: a + scale)
    jax.jit(jnp.negative, donate_argnums=0)(donated := spread(x, "all"))
    """)
    assert notices(run) == ""
    split = cells["box"].inside["split"]
    assert split.dtype == "bfloat16"
    assert (split == cells["half"] * 4).all()
    assert cells["box"].inside["none"].shape == (0, 3)
    assert cells["table"]["columns"] is cells["twice"]
    assert (np.asarray(cells["twice"]) == cells["x"]).all()
    assert (cells["weak"] * cells["half"][0, :3]).dtype == "bfloat16"
    assert cells["folded"] == jax.random.fold_in(cells["keys"][1], 3)
    assert cells["same"] is jax.nn.relu
    assert cells["shifted"](1.0) == 3
    assert cells["donated"].is_deleted()


def test_an_array_of_64_bits_keeps_them(cells):
    source = (
        "jax.config.update('jax_enable_x64', True)\nthird = spread(jnp.ones((2, 1)), 'all') / 3"
    )
    third = cells.start(source).result(150)["third"]
    assert np.asarray(third).tolist() == [[1 / 3]] * 2


def test_a_mesh_stays_for_later_cells_and_a_model_that_names_it_comes_back(cells):
    cells.remote("""
    mesh = jax.make_mesh((jax.device_count(),), ("all",))
    jax.set_mesh(mesh)
    rows = NamedSharding(mesh, P("all"))
    double = jax.jit(lambda a: 2 * a, out_shardings=rows)
    model = {"mesh": mesh, "weights": jax.device_put(x, rows)}
    """)
    assert {type(cells[name]) for name in ("mesh", "rows", "double")} == {RemoteValue}
    assert dict(cells["model"]["mesh"].shape) == {"all": 1}
    cells["weights"] = cells.pop("model")["weights"]
    cells.remote("""
    is_set = not jax.sharding.get_abstract_mesh().empty
    doubled = double(jax.device_put(weights, rows))
    own = doubled.addressable_data(0).shape
    """)
    assert (cells["is_set"], cells["own"]) == (False, (12, 6))
    assert (cells["doubled"] == 2 * cells["x"]).all()


@pytest.mark.parametrize(
    "made",
    [
        "NamedSharding(Mesh(np.array(jax.devices()), ('all',)), P())",
        "keras.distribution.DataParallel()",
    ],
)
def test_the_notebooks_mesh_is_refused_by_name(cells, made):
    cells.local(f"own = {made}")
    with pytest.raises(nbcluster.ClusterError, match=r"`own`.*not the workers'.*inside the cell"):
        cells.start("print(own, jax)")


def test_a_large_split_array_stays_until_it_is_asked_for(cells):
    with dask.config.set({"nbcluster.ship.return-limit": 500}):
        run = cells.remote("large, small = spread((x, x[:2]), 'all')")
        assert "`large` (sharded ArrayImpl of 576 B)" in notices(run)
        assert (cells["small"] == cells["x"][:2]).all()
        pulled = cells.cluster._session.pull("large", cells["large"], {})
    assert (pulled == cells["x"]).all()


def test_a_split_array_that_one_rank_alone_has_kept_stays(cells):
    run = cells.remote("""
    kept = spread(x, "all")
    if nbcluster.rank():
        del kept
    """)
    assert "whose shards not every rank has" in notices(run)


def test_the_notebooks_nnx_model_is_trained_in_place(cells):
    from flax import nnx

    cells.local(NNX_MODEL)
    kernel = cells["model"].first.kernel
    run = cells.remote(source := NNX.format(epochs=2))
    assert notices(run) == ""
    assert cells["model"].first.kernel is kernel
    wanted = in_one_process(cells, NNX_MODEL + source)[0]
    assert_close(nnx.state(cells["model"], nnx.Any(nnx.Param, nnx.BatchStat)), wanted)
    cells.local("step(model, optimizer, x, y)")
    assert cells["optimizer"].step[...] == 3


def test_a_batch_with_a_nan_is_placed_also_from_a_thread_and_unequal_ones_are_refused(cells):
    cells.remote("""
        import jax, nbcluster, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        def put(rows):
            mesh = jax.sharding.Mesh(jax.devices(), ("data",))
            return jax.device_put(rows, jax.NamedSharding(mesh, jax.P("data")))
        def totals(rows):
            with ThreadPoolExecutor(1) as pool:
                batches = [put(rows), *pool.map(put, [rows] * 3)]
                return [float(jax.numpy.nansum(batch)) for batch in batches]
        found = totals(np.array([1, np.nan, 2, 3]))
    """)
    assert cells["found"] == [6] * 4
    with pytest.raises(RemoteError, match="not the same on each process"):
        cells.remote("totals(np.ones(4) * nbcluster.rank())")


def test_a_trainer_outlives_the_collection_of_the_arrays_that_it_has_packed(cells):
    source = "import jax, os; arrays = [jax.numpy.ones(n) for n in range(1, 9)]; print(os.getpid())"
    assert len({cells.remote(source).logs() for _ in range(3)}) == 1
