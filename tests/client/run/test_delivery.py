"""What reaches the notebook's folder as a run ends, and what must not."""

import shutil
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nbcluster
from nbcluster import ClusterError
from nbcluster.client.connect.connection import Connection
from nbcluster.client.sweep import driver, result_store
from tests.support import PATIENCE, Cells, notices, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::nbcluster.ClusterWarning")
wide = pytest.mark.wide

OLD = "open('model.txt', 'w').write('old'); open('other.txt', 'w').write('old'); name = 'old'"
REPORT = "import tensorflow as tf; tf.summary.scalar('loss', x, step=0); del tf"


class Hold:
    """Keeps the first call of a function waiting, as a slow link or disk would."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._released = threading.Event(), threading.Event()
        original = getattr(owner, name)

        def held(*args):
            if not self.reached.is_set():
                self._thread = threading.current_thread()
                self.reached.set()
                self._released.wait(PATIENCE)
            return original(*args)

        monkeypatch.setattr(owner, name, held)

    def finish(self):
        self._released.set()
        self._thread.join(PATIENCE)


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != "logs"}


@pytest.mark.parametrize(
    "way",
    ["abandon", *(pytest.param(way, marks=wide) for way in ("kill", "disconnect", "attached"))],
)
def test_nothing_of_an_abandoned_run_arrives(cells, folder, monkeypatch, way):
    hold = Hold(monkeypatch, Connection, "download")
    if way in ("disconnect", "attached"):
        session = cells.cluster._session
        other = nbcluster.connect(session.connection.address)
        run = Cells(other).start(OLD, workers=1, name=way)
    else:
        run = cells.start(OLD)
    assert hold.reached.wait(PATIENCE)
    if way == "abandon":
        run._tracker.abandon("The run was killed.")
    elif way == "kill":
        run._tracker.kill()
    else:
        other.close()
    cells.remote("open('model.txt', 'w').write('new')")
    hold.finish()
    assert texts(folder) == {"model.txt": "new"}
    with pytest.raises(ClusterError):
        run.result()
    if way == "attached":
        assert cells.cluster.attach(way).result(PATIENCE)["name"] == "old"
        assert texts(folder) == {"model.txt": "old", "model.txt.1.bak": "new", "other.txt": "old"}


@wide
def test_two_interrupts_while_the_files_return(kernel):
    kernel.run("""
        import threading
        from nbcluster.client.connect.connection import Connection
        download, released = Connection.download, threading.Event()
        def held(*args):
            global thread
            Connection.download, thread = download, threading.current_thread()
            open("held", "w").close()
            released.wait()
            download(*args)
        Connection.download = held
    """)
    reply = kernel.start(f"%%cluster -n 2\n{OLD}")
    wait_until((kernel.folder / "held").exists)
    kernel.manager.interrupt_kernel()
    kernel.read(reply, lambda reply: "Interrupt again" in reply.stderr)
    kernel.manager.interrupt_kernel()
    assert "The run was killed" in kernel.read(reply).traceback
    kernel.run("%%cluster -n 2\nopen('model.txt', 'w').write('new')")
    kernel.run("released.set(); thread.join()")
    assert (kernel.folder / "model.txt").read_text() == "new"
    assert not (kernel.folder / "other.txt").exists()
    assert not kernel.value("'name' in globals()")


@wide
@pytest.mark.parametrize("step", [(Connection, "download"), (result_store, "_copy_saved")])
def test_nothing_of_a_killed_sweep_arrives(cluster, folder, monkeypatch, step):
    hold = Hold(monkeypatch, *step)
    sweep = cluster.submit(f"{OLD}\n{REPORT}", sweep={"x": [1]}, metric="loss")
    assert hold.reached.wait(PATIENCE)
    driver.kill(sweep._standings)
    hold.finish()
    with pytest.raises(ClusterError, match="was killed"):
        sweep.result(PATIENCE)
    assert texts(folder) == {}
    assert bool(list(folder.rglob("model.txt"))) == (step[0] is result_store)


def test_small_files_share_a_request(cells, folder, monkeypatch):
    download, requests = Connection.download, []

    def counted(connection, blobs, write):
        download(connection, blobs, lambda *batch: requests.append(write(*batch)))

    monkeypatch.setattr(Connection, "download", counted)
    cells.remote("for n in range(200): open(str(n), 'w').write('x' * (n // 2))")
    assert texts(folder) == {str(n): "x" * (n // 2) for n in range(200)}
    # The other is for the values.
    assert len(requests) == 2


def test_an_output_that_the_cell_never_sets_gets_a_notice(cells):
    run = cells.remote("model = 1", output="modle,model")
    assert notices(run).startswith("`-o modle` brought nothing back")
    assert notices(run).endswith("Did you mean `model`?")


@pytest.mark.parametrize("points", [2, pytest.param(1, marks=wide)])
def test_a_log_folder_deleted_in_mid_run_is_written_again(cells, folder, points):
    source = f"""
        import nbcluster, tensorflow as tf
        for epoch in nbcluster.epochs(2):
            if epoch < {points}:
                tf.summary.scalar("loss", epoch, step=epoch)
    """
    run = cells.start(source, step=True)
    wait_until(lambda: run.state == "paused" and run.scalars)
    # In one step, since the run is being stored there.
    (folder / "logs").rename(folder / "deleted")
    run.resume()
    assert notices(cells.finish(run)).count("was deleted while the run was using it") == 1
    scalars = EventAccumulator(str(run.logdir)).Reload().Scalars("loss")
    assert [point.step for point in scalars] == list(range(points))


@wide
def test_a_sweep_says_which_files_went_with_its_log_folder(cluster, folder, monkeypatch):
    hold = Hold(monkeypatch, result_store, "_copy_saved")
    sweep = cluster.submit(f"{OLD}\n{REPORT}", sweep={"x": [1]}, metric="loss")
    assert hold.reached.wait(PATIENCE)
    shutil.rmtree(folder / "logs")
    hold.finish()
    with pytest.warns(nbcluster.ClusterWarning, match="could not be written: the trial's log"):
        assert sweep.result(PATIENCE)["name"] == "old"
