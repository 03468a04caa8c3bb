"""The port that a worker holds for a trainer."""

import socket

import pytest

from nbcluster.cluster.worker.ports import reserved_address


def test_a_reserved_port_opens_only_for_its_trainer():
    with reserved_address("127.0.0.1") as address:
        place = "127.0.0.1", int(address.rpartition(":")[2])
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(place)
        with socket.create_server(place):
            socket.create_connection(place, 10).close()
