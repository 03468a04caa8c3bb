"""Everything in a trainer that touches the insides of PyTorch. `Backend` is the way in."""

from nbcluster.trainer.backends.torch.backend import Backend

__all__ = ["Backend"]
