"""The time and idle limits, on real schedulers."""

import asyncio

import pytest
from distributed import Client, Scheduler, Worker
from distributed.core import Status

from nbcluster.launch.node import limits
from nbcluster.launch.node.limits import Limits
from tests.support import PATIENCE

pytestmark = pytest.mark.launchers

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def scheduler_with(*plugins, **options):
    return Scheduler(port=0, plugins=plugins, **LOOPBACK, **options)


async def ended(scheduler):
    await asyncio.wait_for(scheduler.finished(), PATIENCE)


async def outlast_a_limit():
    """Waits for a scheduler that nobody joins, with a longer limit than those under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "REGISTRATION_SECONDS", 2)
        async with scheduler_with(Limits(time=1000, idle=0.1)) as unused:
            await ended(unused)


def test_a_notebook_keeps_a_cluster_that_dask_would_call_idle():
    async def scenario():
        async with scheduler_with(Limits(time=1000, idle=1), idle_timeout=0.5) as scheduler:
            # It waits for its first notebook for longer than the limit.
            await outlast_a_limit()
            async with Client(scheduler.address, asynchronous=True, set_as_default=False):
                await outlast_a_limit()
                assert scheduler.status == Status.running
            await ended(scheduler)

    asyncio.run(scenario())


def test_a_connection_with_no_notebook_behind_it_does_not(monkeypatch, capsys):
    monkeypatch.setattr(limits, "REGISTRATION_SECONDS", 2)
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 1)
    silent = {"heartbeat_interval": "1h", "timeout": 1}

    async def scenario():
        async with (
            scheduler_with(Limits(time=1000, idle=1)) as scheduler,
            Client(scheduler.address, asynchronous=True, set_as_default=False, **silent),
        ):
            await ended(scheduler)

    asyncio.run(scenario())
    assert "has reached its --idle limit" in capsys.readouterr().err


def test_time_counts_from_the_first_worker_and_ends_with_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(limits, "WARNING_SECONDS", 3.5)

    async def scenario():
        async with (
            scheduler_with(Limits(time=4, idle=1000)) as scheduler,
            Client(scheduler.address, asynchronous=True, set_as_default=False, timeout=1),
        ):
            await outlast_a_limit()
            assert scheduler.status == Status.running
            async with Worker(scheduler.address, **LOOPBACK) as worker:
                await ended(worker)
            await ended(scheduler)

    asyncio.run(scenario())
    printed = capsys.readouterr().err
    assert "Stop a run before then" in printed
    assert "has reached its --time limit" in printed
