"""What the tests of Kubernetes, GKE and Vertex AI share."""

import os
from pathlib import Path

from tests.support import Kernel, is_gone, wait_until

HERE = Path(__file__).parent
PYTHONPATH = os.pathsep.join(map(str, (HERE / "no_cloud", HERE.parents[1])))
INFO = "nbcluster.current().client.scheduler_info(n_workers=-1)"

TRAIN = """%%cluster
import os, keras, numpy as np
x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1), "mse")
model.fit(x, x @ [2, -3], epochs=5, verbose=0)
weights = model.get_weights()[0].round(2).ravel().astype(float).tolist()
ranks, variables = nbcluster.world_size(), dict(os.environ)
del model, keras
"""
# It uses no Dask task, like any run, and goes on until the file is there.
WORK_UNTIL = """%%cluster --background --strategy none -n 1
import pathlib, time
pathlib.Path("{0}.begun").touch()
while not pathlib.Path("{0}").exists():
    with open("{0}.begun", "a") as ticks:
        ticks.write(".")
    time.sleep(0.1)
"""


def cloud_kernel(folder, **environment):
    """It can find neither Google's credentials nor this machine's own Kubernetes config."""
    nowhere = {"KUBECONFIG": str(folder / "no-kubeconfig"), "PYTHONPATH": PYTHONPATH}
    kernel = Kernel(folder, HOME=str(folder), **nowhere | environment)
    kernel.run("%load_ext nbcluster\nimport nbcluster")
    return kernel


def refusal(kernel, source):
    """What the user reads when a cell fails."""
    reply = kernel.attempt(source)
    assert reply.error_name in ("", "ClusterError", "RefusedError", "UnreachableError"), (
        reply.traceback
    )
    assert reply.error_name or "UsageError" in reply.stderr, reply
    return reply.traceback + reply.stderr


def start_until(kernel, source, text):
    reply = kernel.read(kernel.start(source), until=lambda reply: text in reply.stdout)
    assert text in reply.stdout, reply
    return reply


def interrupt(kernel, reply):
    kernel.manager.interrupt_kernel()
    assert kernel.read(reply).error_name == "KeyboardInterrupt", reply


def local_leftovers(kernel):
    return [*kernel.folder.glob(".cache/nbcluster/*"), *kernel.process.children()]


def outlive_the_kernel(doomed, start, idle=15):
    """Kills a kernel in a run, which must go on past the idle limit and be there for a new one."""
    done, ticks = doomed.folder / "done", doomed.folder / "done.begun"
    with doomed:
        rejoin = doomed.run(f"{start} -n 1 --idle {idle}s").stdout.partition("rejoin with: ")[2]
        doomed.run(WORK_UNTIL.format(done))
        wait_until(ticks.exists)
        (helper,) = doomed.process.children()
        doomed.process.kill()
    then = ticks.stat().st_size
    wait_until(lambda: ticks.stat().st_size > then + 10 * (idle + 2), 60)
    with cloud_kernel(doomed.folder) as second:
        second.run(rejoin)
        assert second.value("nbcluster.current().attach().state.ended") is False
        second.process.kill()
    done.touch()
    wait_until(lambda: is_gone(helper))
    assert not list(doomed.folder.glob(".cache/nbcluster/*"))


def assert_it_trains(kernel, workers):
    kernel.run(TRAIN)
    assert kernel.value("(ranks, [round(each) for each in weights])") == (workers, [2, -3])
    assert "NBCLUSTER_KEYS" not in kernel.value("variables")
