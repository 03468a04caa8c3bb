"""A worker's side: its devices, its trainers, and watching over them."""

from nbcluster.cluster.releases import Misfit


def __getattr__(name: str) -> object:
    # A scheduler of 0.1.0 has each worker that joins it load the plugin from here.
    if name == "TrainerSupervisor":
        return Misfit
    raise AttributeError(name)
