import pytest

from nbcluster.protocol.controls import Kill


@pytest.fixture
def no_run_left(cluster):
    """A test that failed must not leave the shared kernel at a prompt."""
    yield
    connection = cluster._session.connection
    for run in connection.summaries():
        if not run.state.ended:
            connection.control(run.id, Kill())
