"""Libraries that train with PyTorch. Each is set up when a cell first imports it."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.checkpoint.snapshot import Role

# A library's module, and ours whose `install` takes it.
_SETUPS = {
    "accelerate": "huggingface.accelerator",
    "transformers.trainer": "huggingface.trainer",
    "lightning.pytorch": "lightning.setup",
    "pytorch_lightning": "lightning.setup",
}
# By a class's name, so that nothing is imported. The loops save the rest of a trainer's state.
_ROLES: dict[str, dict[str, Role]] = {
    "accelerate": {
        **dict.fromkeys(("Accelerator", "AcceleratedOptimizer", "AcceleratedScheduler"), "scope"),
        "DataLoaderAdapter": "scope",
        **dict.fromkeys(("AcceleratorState", "PartialState", "GradientState"), "inert"),
        "GeneralTracker": "inert",
    },
    "transformers": {
        **dict.fromkeys(("Trainer", "TrainingArguments", "TrainerCallback"), "scalars"),
        **dict.fromkeys(("PreTrainedTokenizerBase", "ProcessorMixin"), "inert"),
        "DataCollatorMixin": "scope",
    },
    "datasets": dict.fromkeys(("Dataset", "IterableDataset"), "inert"),
    "lightning": {"Callback": "scalars", "Trainer": "inert", "Logger": "inert"},
    "nbcluster": {"SharedBatches": "scope", "SharedRows": "inert", "Gang": "inert"},
}
_ROLES["pytorch_lightning"] = _ROLES["lightning"]


def install(context: Context) -> None:
    def set_up(ours: str, module: ModuleType) -> None:
        import_module(f"{__package__}.{ours}").install(context, module)

    for name, ours in _SETUPS.items():
        wrapt.register_post_import_hook(functools.partial(set_up, ours), name)


@functools.lru_cache(maxsize=1024)
def role(kind: Any) -> Role | None:
    for base in kind.__mro__:
        if found := _ROLES.get(_package(base), {}).get(base.__name__):
            # All the attributes of a user's own callback are followed.
            is_the_users = base.__name__.endswith("Callback") and _package(kind) not in _ROLES
            return "scope" if is_the_users else found
    return None


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
