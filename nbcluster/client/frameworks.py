"""Which framework a cell's ranks are set up for."""

from nbcluster.client.options import RunOptions
from nbcluster.client.shipment import Shipment
from nbcluster.protocol.spec import Framework


def framework_for(shipment: Shipment, options: RunOptions) -> Framework:
    return "tensorflow"
