"""`nbcluster serve` and `nbcluster join`, and who gets in."""

import signal
from contextlib import ExitStack

import dask.config
import pytest
from click.testing import CliRunner
from distributed import Client, Security, WorkerPlugin

import nbcluster
from nbcluster import ClusterError
from nbcluster.cli import join, main, serve
from nbcluster.client.connect.cluster_file import ClusterFile, read_cluster_file
from tests.support import NO_FRAMEWORK, wait_until
from tests.support.served import ON_LOOPBACK, Served, nbcluster_command

pytestmark = pytest.mark.workshop


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as stack:
        served = Served(stack, tmp_path_factory.mktemp("served"))
        served.scheduler = served.serve("--most-workers=2", "--longest-run", "90 sec")
        served.worker = served.join(PYTHONPATH=NO_FRAMEWORK).says("Joined")
        yield served


@pytest.fixture
def served(tmp_path):
    with ExitStack() as stack:
        yield Served(stack, tmp_path)


def port_of(served):
    return int(served.fields["listen"].rpartition(":")[2])


def test_each_process_opens_one_port_and_shows_no_key(running):
    assert running.scheduler.listening() == [("127.0.0.1", port_of(running))]
    assert [host for host, _ in running.worker.listening()] == ["127.0.0.1"]
    assert running.file.stat().st_mode & 0o777 == 0o600
    assert "Most workers: 2; longest run: 1m30s; longest pause: no limit" in (
        running.scheduler.output
    )
    assert running.leaks(running.file.read_text())
    for command in (running.scheduler, running.worker):
        process = command.process
        assert not running.leaks(f"{command.output} {process.cmdline()} {process.environ()}")


def test_status_lists_the_workers(running):
    done = nbcluster_command("status", running.file, cwd=running.folder)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"{running.fields['address']}: 1 worker." in done.stdout


def test_the_doctor_examines_the_cluster_of_a_file(running):
    done = nbcluster_command("doctor", running.file, cwd=running.folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{running.fields['address']} and 1 worker" in done.stdout
    assert not running.leaks(done.stdout + done.stderr)


def test_without_the_file_nobody_gets_in(running, folder):
    address = running.fields["address"]
    with pytest.raises(ClusterError, match=r"needs credentials.*its cluster file"):
        nbcluster.connect(address)
    with pytest.raises(ClusterError, match=r"uses TLS.*its cluster file"):
        nbcluster.connect(address.removeprefix("tls://"))

    another = ClusterFile.create(address, address)
    another.write(folder / "last year.json")
    with pytest.raises(ClusterError, match="does not match this cluster file"):
        nbcluster.connect("last year.json")
    done = nbcluster_command("join", "last year.json", cwd=folder)
    assert done.returncode == 1
    assert "does not match this cluster file" in done.stderr

    # The certificate is no secret, so trusting it must not be enough, at either port.
    own = another.security()
    trusting = Security(
        tls_ca_file=read_cluster_file(running.file).security().tls_ca_file,
        tls_client_cert=own.tls_client_cert,
        tls_client_key=own.tls_client_key,
    )
    for command in (running.scheduler, running.worker):
        refusals = command.output.count("certificate verify failed")
        with pytest.raises(OSError, match=r"TLS|SSL|Stream"):
            Client("tls://{}:{}".format(*command.listening()[0]), security=trusting, timeout=5)
        command.says("certificate verify failed", refusals + 1)


def tls_settings(security, folder):
    parts = {
        "ca-file": security.tls_ca_file,
        "client.cert": security.tls_client_cert,
        "client.key": security.tls_client_key,
    }
    for name, text in parts.items():
        (folder / name).write_text(text)
    return {f"distributed.comm.tls.{name}": str(folder / name) for name in parts}


def test_a_tls_address_works_through_dask_s_settings(running, folder):
    address = running.fields["address"]
    credentials = tls_settings(read_cluster_file(running.file).security(), folder)
    with dask.config.set(credentials), nbcluster.connect(address) as cluster:
        assert len(cluster._session.connection.workers()) == 1
        with dask.config.set({"distributed.comm.require-encryption": True}):
            assert nbcluster.connect(address.removeprefix("tls://")) is cluster
            with pytest.raises(ClusterError, match="require-encryption rules out tcp://"):
                nbcluster.connect(address.replace("tls", "tcp"))


def test_wrong_tls_settings_are_named_and_never_shown(running, folder):
    good = read_cluster_file(running.file).security()
    other = ClusterFile.create("", "").security()
    key = good.tls_client_key
    cases = [
        ({"ca-file": other.tls_ca_file}, r"is not trusted here.*tls\.ca-file"),
        (
            {"client.cert": other.tls_client_cert, "client.key": other.tls_client_key},
            "did not accept this notebook's certificate",
        ),
        ({"client.key": other.tls_client_key}, "the key must be the certificate's"),
        ({"client.key": None}, "Each is a PEM file"),
        ({"client.key": key.replace("\n", " ")}, r"tls\.client\.key names cannot be read"),
        ({"client.key": key.replace("BEGIN", "BEGIN ENCRYPTED")}, "has a passphrase"),
        ({"ca-file": key}, "Each is a PEM file"),
    ]
    for changes, advice in cases:
        changed = {f"distributed.comm.tls.{name}": value for name, value in changes.items()}
        with (
            dask.config.set(tls_settings(good, folder) | changed),
            pytest.raises(ClusterError, match=advice) as caught,
        ):
            nbcluster.connect(running.fields["address"])
        assert not running.leaks(str(caught.value))


def test_serving_twice_is_refused_and_changes_nothing(running):
    before = running.file.read_bytes()
    done = nbcluster_command("serve", running.file, cwd=running.folder)
    assert done.returncode == 1
    assert "Is it being served already?" in done.stderr
    assert "Traceback" not in done.stderr
    assert running.file.read_bytes() == before


def test_workers_and_notebooks_come_back_after_a_drop_and_a_restart(served):
    assert served.serve().stop() == 0
    first = served.file.read_bytes()
    worker = served.join(PYTHONPATH=NO_FRAMEWORK).says("Waiting for it")
    served.file.chmod(0o644)
    scheduler = served.serve().says("still valid")
    worker.says("Joined")
    assert (served.file.read_bytes(), served.file.stat().st_mode & 0o777) == (first, 0o600)

    def drop(dask_scheduler):
        for stream in dask_scheduler.stream_comms.values():
            stream.comm.abort()

    with nbcluster.connect(served.file) as cluster:
        cluster.client.run_on_scheduler(drop)
        worker.says("Joined", 2)
        scheduler.process.kill()
        worker.says("Lost the scheduler", 2)
        served.serve()
        worker.says("Joined", 3)
        with nbcluster.connect(served.file) as again:
            wait_until(lambda: len(again._session.connection.workers()) == 1)
            run = again.submit("answer = 6 * 7", strategy="none")
            assert run.result(150)["answer"] == 42
    assert len(worker.listening()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_that_is_told_to_stop_tears_its_plugins_down(running, number, tmp_path):
    class Checkpointer(WorkerPlugin):
        name = "slow"

        async def teardown(self, worker):
            await __import__("asyncio").sleep(1)
            (tmp_path / "saved").touch()

    worker = running.join(PYTHONPATH=NO_FRAMEWORK).says("Joined")
    file = read_cluster_file(running.file)
    with Client(file.address, security=file.security(), set_as_default=False) as client:
        client.register_plugin(Checkpointer())
        worker.process.send_signal(number)
        assert worker.process.wait(100) == 0
        assert (tmp_path / "saved").exists()
        client.unregister_worker_plugin("slow")
    assert "Traceback" not in worker.output


def test_a_new_address_keeps_the_key_and_is_remembered(served):
    served.serve().stop()
    before = served.fields
    served.serve("--advertise", "localhost").says("hand the file out again").stop()
    assert served.fields == before | {"address": f"tls://localhost:{port_of(served)}"}
    assert served.serve().says("still valid").listening() == [("127.0.0.1", port_of(served))]


def test_by_default_it_listens_on_this_machine_s_address(monkeypatch):
    monkeypatch.setattr(serve, "get_ip", lambda: "127.0.0.5")
    assert serve._where_to_listen(None, None, None) == ("127.0.0.5", 8786)
    assert serve._where_to_listen(None, " tls://127.0.0.2:99/", None) == ("127.0.0.2", 99)
    assert serve._where_to_listen(None, "::1", 0) == ("::1", 0)


def test_a_machine_with_other_versions_does_not_join():
    with pytest.raises(ClusterError, match=r"does not fit.*but the scheduler runs 2\.7"):
        join._check_versions({"python": "2.7.18.final.0", "nbcluster": "0"})


def test_durations_as_people_write_them():
    written = ["90s", "1.5m", " 1.5 Min", "90 seconds", "0.025h", "1m30s", "00:01:30"]
    for text in written:
        given = main.commands["serve"].make_context("serve", ["--longest-run", text]).params
        assert given["longest_run"] == "1m30s"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["serve", *ON_LOOPBACK, "--longest-run", "10"], "does not say its unit"),
        (["serve", *ON_LOOPBACK, "--longest-pause", "0s"], "must be from 1s"),
        (["serve", *ON_LOOPBACK, "--most-workers", "0"], "not in the range"),
        (["serve", *ON_LOOPBACK, "--advertise", "a b"], "--advertise takes a host name"),
        (["serve", *ON_LOOPBACK, "notes.json"], "It was left as it is"),
        (["serve", *ON_LOOPBACK, "absent/cluster.json"], "Cannot write absent/cluster.json"),
        (["join", "absent.json"], "Cannot read absent.json"),
        (["status", "notes.json"], "not a cluster file from `nbcluster serve`"),
    ],
)
def test_a_wrong_command_gets_its_fix_and_leaves_files_alone(folder, arguments, advice):
    notes = '{"address": "tcp://127.0.0.1:9"}'
    (folder / "notes.json").write_text(notes)
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code
    assert advice in result.output
    assert [path.read_text() for path in folder.iterdir()] == [notes]
