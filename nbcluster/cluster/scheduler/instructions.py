"""What the state machine asks the scheduler to do."""

from dataclasses import dataclass

from nbcluster.protocol.events import Event
from nbcluster.protocol.orders import Order


@dataclass(frozen=True)
class Send:
    worker: str
    order: Order


@dataclass(frozen=True)
class Publish:
    run: str
    event: Event


Instruction = Send | Publish
