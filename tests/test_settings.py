"""Mistyped settings."""

import dask.config
import pytest
from click.testing import CliRunner

import nbcluster
from nbcluster import ClusterError, cli, settings
from tests.support import wait_until
from tests.support.stock_dask import dask_command


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("output.keep-rich", None, "a size"),
        ("cache", "lots", "a size"),
        ("stall-timeout", "", "a length of time"),
        ("runs-kept-for", "a week", "a length of time"),
        ("recovery.wait", -1, "a length of time"),
        ("runs-kept", 2.5, "a whole number"),
        ("checkpoint.share", "2%", "a number"),
        ("checkpoint.share", float("nan"), "a number"),
    ],
)
def test_a_bad_value_is_named_with_what_to_write(key, value, kind):
    with dask.config.set({f"nbcluster.{key}": value}), pytest.raises(ClusterError) as caught:
        settings.check()
    assert str(caught.value).startswith(f"The setting nbcluster.{key} is {value!r}. Make it {kind}")


def test_nothing_starts_with_one(cluster, folder):
    runs = len(cluster._session.connection.summaries())
    with dask.config.set({"nbcluster.output.keep-rich": None}):
        for begin in (
            nbcluster.connect,
            lambda: cluster.submit("1"),
            lambda: nbcluster.start("slurm", dry_run=True),
        ):
            with pytest.raises(ClusterError, match="keep-rich is None"):
                begin()
        for command in (["serve", "--host=127.0.0.1", "--port=0"], ["join", "cluster.json"]):
            assert "keep-rich is None" in CliRunner().invoke(cli.main, command).output
    assert len(cluster._session.connection.summaries()) == runs


def test_a_schedulers_is_told_at_connect(tmp_path):
    file = tmp_path / "scheduler.json"
    scheduler = ("scheduler", "--port=0", "--scheduler-file", file)
    with dask_command(*scheduler, cwd=tmp_path, DASK_NBCLUSTER__RUNS_KEPT_FOR="a week"):
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        with pytest.raises(ClusterError, match=r"On the scheduler: .*runs-kept-for is 'a week'"):
            nbcluster.connect(file)
