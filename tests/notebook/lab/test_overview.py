from types import SimpleNamespace

from distributed import Client

from nbcluster.notebook.lab.overview import describe_cluster


def test_a_cluster_whose_client_has_closed_can_still_be_described(cluster, folder):
    with Client(address := cluster.client.scheduler.address, set_as_default=False) as client:
        joined = SimpleNamespace(client=client, address=address)
        (folder / "logs" / "nbcluster").mkdir(parents=True)
        described = describe_cluster(joined, str(folder.parent))
    assert described["dashboard"].startswith("http://127.0.0.1:")
    assert described["logs"] == "notebook/logs/nbcluster"
    assert describe_cluster(joined, str(folder))["dashboard"] == ""
