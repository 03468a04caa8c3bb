"""A worker's side: its devices, its trainers, and watching over them."""

from nbcluster.cluster.releases import worker_refusal


def __getattr__(name: str) -> object:
    # A scheduler of 0.1.0 has each worker that joins it load the plugin from here.
    raise worker_refusal("0.1.0") if name == "TrainerSupervisor" else AttributeError(name)
