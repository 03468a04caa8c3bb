"""One cell run many times, with other values for some of its names."""

from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.sweep import Sweep
from nbcluster.client.sweep.trial import Trial

__all__ = ["Definition", "Sweep", "Trial"]
