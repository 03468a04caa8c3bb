"""What the sidebar and the tables say of runs that this kernel has left, or has come back to."""

import time

import pytest

import nbcluster
from nbcluster.client.connecting import open_sessions
from nbcluster.notebook.lab.overview import describe_cluster, describe_run, listed_runs
from nbcluster.notebook.panel.rejoin import rejoin_cell
from nbcluster.notebook.views.out_of_sight import runs_out_of_sight
from nbcluster.notebook.views.tables import runs_table
from tests.support import PATIENCE, wait_until

LOOP = "import nbcluster\nfor epoch in nbcluster.epochs(2): pass"


@pytest.fixture
def join(cluster, folder):
    joined = []

    def connect(user):
        joined.append(nbcluster.connect(cluster.client.scheduler.address, user=user))
        return joined[-1]

    yield connect
    for each in joined:
        each.close()


def paused(cluster, name):
    run = cluster.submit(LOOP, workers=1, strategy="none", step=True, name=name)
    wait_until(lambda: run.state == "paused")
    return run


def row(run, current=None):
    (owner,) = [
        session for session, listed in listed_runs(open_sessions()) if listed is run._tracker
    ]
    return describe_run(owner, run._tracker, current._session if current else owner, ".")


def test_a_cluster_whose_client_has_closed_can_still_be_described(join, folder):
    (folder / "logs" / "nbcluster").mkdir(parents=True)
    described = describe_cluster(join("ana")._session, str(folder.parent))
    assert described["dashboard"].startswith("http://127.0.0.1:")
    assert (described["has_bokeh"], described["logs"]) == (True, "notebook/logs/nbcluster")
    (closed := join("bo")).close()
    assert describe_cluster(closed._session, str(folder))["dashboard"] == ""


def test_a_run_that_was_left_is_detached_and_keeps_its_own_times(join):
    first = join("left")
    run = paused(first, "long")
    first.close()
    assert "detached" in repr(run)
    assert "detached" in repr(runs_table("", [run._tracker]))
    again = join("left").attach(rejoin_cell(first._session, run._tracker).split()[-1])
    assert again._tracker.started_at == pytest.approx(run._tracker.started_at, abs=1)
    assert again._tracker.started_at < run._tracker.ended_at
    again.resume()
    again.result(PATIENCE)

    seconds = row(again)["seconds"]
    nbcluster.current().close()
    before = time.time()
    late = join("left").attach("long")
    late.result(PATIENCE)
    assert late._tracker.ended_at < before
    assert row(late)["seconds"] == pytest.approx(seconds, abs=1)


def test_another_user_name_does_not_hide_a_live_run(join):
    run = paused(first := join("ana maria"), "hers")
    second = join("bo")
    said = "has hers in progress as ana maria. To get back, connect with `--user 'ana maria'`"
    assert said in "".join(runs_out_of_sight(second._session))
    assert row(run, second)["elsewhere"].startswith("as ana maria on tcp://")
    # As for a new kernel, which has only the scheduler's word.
    first.close()
    assert said in "".join(runs_out_of_sight(second._session))
    (mine := join("ana maria").attach("hers")).stop()
    mine.result(PATIENCE)
    assert not runs_out_of_sight(second._session)


def test_a_name_that_ipython_would_evaluate_is_left_out_of_the_way_back(join):
    run = (joined := join("ana")).submit("1", workers=1, strategy="none", name="{quit()}")
    run.result(PATIENCE)
    assert rejoin_cell(joined._session, run._tracker).endswith("--user ana\n%cluster runs")
