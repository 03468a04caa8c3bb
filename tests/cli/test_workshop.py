"""A teacher and two students, each in a real kernel, on a served cluster of two workers."""

import re
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support import Kernel, wait_until
from tests.support.served import Served, nbcluster_command

pytestmark = pytest.mark.workshop

TRAINING = """
import keras, numpy as np
x = np.linspace(-1, 1, 64)[:, None]
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.3), "mse")
model.fit(x, 3 * x, epochs=10**6, verbose=0)
"""
SETTINGS = {"DASK_NBCLUSTER__WIDGETS": "False", "DASK_NBCLUSTER__CONNECT_TIMEOUT": "30s"}
CONNECTION = "nbcluster.current()._session.connection"
LATEST = "nbcluster.current().runs()[-1]"


def enter(stack, served, user):
    folder = served.folder / user
    folder.mkdir(exist_ok=True)
    shutil.copy(served.file, folder / "cluster (1).json")
    kernel = stack.enter_context(Kernel(folder, **SETTINGS))
    kernel.run("%load_ext nbcluster\nimport nbcluster")
    kernel.greeting = kernel.run(f"%cluster connect cluster (1).json --user {user}")
    return kernel


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    with ExitStack() as stack:
        served = Served(stack, tmp_path_factory.mktemp("room"))
        scheduler = served.serve()
        key = served.fields["key"]
        workers = [served.join(DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY=key) for _ in range(2)]
        scheduler.says("there are 2")
        kernels = {user: enter(stack, served, user) for user in ("ana", "bo", "teacher")}
        yield SimpleNamespace(served=served, scheduler=scheduler, workers=workers, **kernels)


@pytest.fixture(autouse=True)
def _leave_it_idle(room):
    yield
    room.teacher.run("%cluster stop --all")
    wait_until(lambda: not live(room))


def live(room):
    fields = "(f'{r.user}/{r.name}', (str(r.state), r.place, r.progress.completed_epochs))"
    runs = f"dict({fields} for r in {CONNECTION}.summaries() if not r.state.ended)"
    return room.teacher.value(runs)


def has_trained(room, *names):
    runs = live(room)
    return all(name in runs and runs[name][2] > 20 for name in names)


def text_of(reply):
    return "\n".join(display["text/plain"] for display in reply.displays)


def slope_in(kernel):
    return kernel.value("round(float(model.get_weights()[0][0, 0]), 1)")


def test_nothing_of_one_notebook_shows_in_another(room):
    source = """
        %%cluster -n 2 --name lesson
        import builtins, os, sys
        import helpers
        seen = {
            "helpers": helpers.OWNER,
            "files": sorted(name for name in os.listdir() if name.endswith(".txt")),
            "leftovers": [
                getattr(builtins, "left", None),
                os.environ.get("LEFT"),
                sys.modules.get("left"),
                globals().get("le" + "ft"),
            ],
        }
        left = builtins.left = os.environ["LEFT"] = helpers.OWNER
        sys.modules["left"] = type(sys)("left")
        with open(f"{left}.txt", "w") as file:
            file.write(left)
        print("I am", left)
    """
    for user in ("ana", "bo"):
        kernel = getattr(room, user)
        (kernel.folder / "helpers.py").write_text(f"OWNER = {user!r}")
        assert re.findall(r"I am \w+", kernel.run(source).stdout) == [f"I am {user}"]
        assert kernel.value("seen") == {"helpers": user, "files": [], "leftovers": [None] * 4}
    for user in ("ana", "bo"):
        kernel = getattr(room, user)
        assert [path.name for path in kernel.folder.glob("*.txt")] == [f"{user}.txt"]
        assert kernel.run("%cluster logs lesson --rank 1").stdout == f"I am {user}\n"
    assert "has no runs yet" in room.teacher.attempt("%cluster logs lesson").traceback


def test_no_output_or_environment_holds_the_key(room):
    source = "%%cluster -n 2\nimport os, sys\nprint(dict(os.environ), sys.argv, os.listdir())"
    environment = room.ana.run(source)
    assert "KERAS_BACKEND" in environment.stdout
    client = "nbcluster.current().client"
    replies = [
        environment,
        room.ana.greeting,
        room.ana.run(f"display(nbcluster.current(), {client}, {client}.security, vars({client}))"),
        room.ana.run(f"import dask, os; print(dask.config.config, {client}.get_scheduler_logs())"),
        room.ana.run(f"print(dict(os.environ), {client}.get_worker_logs())"),
        room.ana.run(
            "%%cluster -n 2\nimport glob\nfor path in glob.glob('*.json'): print(open(path).read())"
        ),
        room.ana.run(f"security = {client}.security"),
        room.ana.attempt("%%cluster -n 2\nprint(security.tls_client_key)"),
    ]
    assert replies[-1].status == "error"
    assert not room.served.leaks(f"{replies} {room.scheduler.output} {room.workers[0].output}")


def test_the_line_is_fair_and_the_teacher_sees_and_stops_it(room):
    ana, bo, teacher = room.ana, room.bo, room.teacher
    for name in ("first", "second", "third"):
        ana.run(f"%%cluster -n 1 --background --name {name}{TRAINING}")
    waiting = bo.start(f"%%cluster --name first{TRAINING}")
    bo.read(waiting, lambda reply: "first queued" in reply.stdout)
    wait_until(lambda: has_trained(room, "ana/first", "ana/second"))
    places = {name: place for name, (_, place, _) in live(room).items() if place}
    assert places == {"bo/first": 1, "ana/third": 2}
    assert "queued (2 of 2)" in (own := text_of(ana.run("%cluster status")))
    assert "Other notebooks have 1 run in progress or in line" in own
    assert " first\n" in own
    assert " ana/first\n" in text_of(teacher.run("%cluster status"))

    terminal = nbcluster_command("status", room.served.file, cwd=room.served.folder).stdout
    assert "2 of 2 workers busy. 2 runs in progress, 2 in line" in terminal
    assert re.search(r"ana/second +running +1 +\d+/1000000 .* [▁-█]+\n", terminal)

    assert "Others have: ana/first, bo/first" in teacher.attempt("%cluster stop first").traceback
    assert "Stopping ana/second" in teacher.run("%cluster stop ana/second").stdout
    wait_until(lambda: has_trained(room, "bo/first"))
    assert live(room)["ana/third"][:2] == ("queued", 1)

    # The cell has ended, and its output goes on changing.
    view = teacher.run("%cluster status --all")
    view.status = None
    teacher.read(view, lambda reply: len(reply.displays) > 1)
    assert re.search(r"bo/first +running", view.displays[-1]["text/plain"])
    assert view.displays[-1]["text/html"].count("<svg") == 3

    assert "Stopping 3 runs" in teacher.run("%cluster stop --all").stdout
    assert bo.read(waiting).status == "ok"
    assert "teacher stopped" in waiting.stderr
    assert slope_in(bo) == 3
    wait_until(lambda: not live(room))
    states = "[(str(run.state), run.epoch > 0) for run in nbcluster.current().runs()[-3:]]"
    wait_until(lambda: ana.value(states) == [("stopped", True)] * 2 + [("stopped", False)])
    assert "stopped while in line" in ana.attempt(f"{LATEST}.result()").traceback


def test_a_new_kernel_lists_only_its_user_s_earlier_runs(room):
    room.ana.run("%%cluster -n 1 --name mine\nanswer = 42")
    room.bo.run("%%cluster -n 1 --name not-mine\npass")
    with ExitStack() as stack:
        second = enter(stack, room.served, "ana")
        listed = text_of(second.run("%cluster runs"))
        assert (
            "mine (finished, its kernel is connected)"
            in second.attempt("%cluster attach").traceback
        )
        second.run("%cluster attach mine")
        assert second.value("answer") == 42
    assert "`%cluster attach RUN`" in listed
    assert re.search(r"\nmine +finished", listed)
    assert "not-mine" not in listed


def test_the_listed_name_of_a_run_attaches_to_it_though_this_kernel_has_a_namesake(room):
    with ExitStack() as stack:
        second = enter(stack, room.served, "ana")
        room.ana.run("%%cluster -n 1 --name twin\nanswer = 'first'")
        second.run("%%cluster -n 1 --name twin\nanswer = 'second'")
        (label,) = re.findall(r"twin@\w+", text_of(second.run("%cluster runs")))
        second.run(f"%cluster attach {label}")
        assert second.value("answer") == "first"


@pytest.mark.wide
def test_after_a_restart_with_limits_all_come_back_and_a_stopped_run_keeps_its_model(room):
    view = room.teacher.run("%cluster status --all")
    room.scheduler.stop()
    view.status = None
    room.teacher.read(view, lambda reply: "is not answering" in text_of(reply))
    room.scheduler = room.served.serve(
        "--most-workers=1", "--longest-run=30s", "--longest-pause=1s"
    )
    room.scheduler.says("there are 2")
    for user in ("ana", "bo", "teacher"):
        reply = getattr(room, user).run(f"%cluster connect cluster (1).json --user {user}")
        assert "2 workers" in text_of(reply)

    assert "-n 1" in room.ana.attempt("%%cluster -n 2\npass").traceback
    # A warm trainer, so that the time goes into training.
    room.ana.run("%%cluster\nimport keras")
    assert "limit for a pause" in room.ana.run(f"%%cluster --step{TRAINING}").stderr
    assert room.ana.value(f"(str({LATEST}.state), len(model.get_weights()))") == ("stopped", 2)
    assert "limit for a run" in room.ana.run(f"%%cluster{TRAINING}").stderr
    assert slope_in(room.ana) == 3


def test_the_teacher_stops_a_run_from_a_terminal(room):
    def stop(name):
        return nbcluster_command("stop", "cluster.json", name, cwd=room.served.folder)

    reply = room.ana.start(f"%%cluster -n 1 --name long\n{TRAINING}")
    wait_until(lambda: has_trained(room, "ana/long"))
    wrong = stop("ana/lnog")
    assert wrong.returncode == 1
    assert "Did you mean ana/long? `nbcluster status cluster.json` lists" in wrong.stderr
    assert stop("ana/long").stdout == "Stopping ana/long. Its results go to its own notebook.\n"
    assert "stopped this run" in room.ana.read(reply).stderr
    assert (reply.status, slope_in(room.ana)) == ("ok", 3)
