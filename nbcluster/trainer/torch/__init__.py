"""Everything in a trainer that touches the insides of PyTorch. `Runtime` is the way in."""

from nbcluster.trainer.torch.runtime import Runtime

__all__ = ["Runtime"]
