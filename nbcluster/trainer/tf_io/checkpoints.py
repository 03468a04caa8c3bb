"""Data sets and summary writers in checkpoints."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from nbcluster.trainer.checkpoint.snapshot import Role, Way
from nbcluster.trainer.tf_io import pipelines

_INERT = (tf.__internal__.function.Function, tf.data.Iterator, summary_ops_v2.SummaryWriter)


def role(value: object) -> Role | None:
    kind = type(value)
    if issubclass(kind, tf.data.Dataset):
        return "source"
    return "inert" if issubclass(kind, _INERT) else None


def others(holders: Mapping[Way, Any]) -> dict[Way, Any]:
    return {way: each for way, each in holders.items() if role(each) != "source"}


def save(holders: Mapping[Way, Any]) -> dict[Way, Any]:
    return {way: pipelines.save(each) for way, each in holders.items() if role(each) == "source"}


def load(
    holders: Mapping[Way, Any], saved: Any, spared: Collection[int], notice: Callable[[str], None]
) -> None:
    for way, each in holders.items():
        if way in saved and role(each) == "source":
            pipelines.load(each, saved[way], spared, notice)
