"""`python -m nbcluster.trainer.self_check FILE`: do the overrides fit this TensorFlow and Keras?

Tiny models train under stock Keras, and then as a cell on two replicas of this one process. FILE
gets what broke, or nothing.
"""

import ast
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.debugging import Release
from nbcluster.protocol.errors import cause_of
from nbcluster.protocol.orders import Execute, Finished, Placement
from nbcluster.protocol.spec import Limits, RunSpec
from nbcluster.shipping.inputs import InputPacker
from nbcluster.shipping.results import Results
from nbcluster.trainer.core.channel import Channel, Inbox
from nbcluster.trainer.core.shell import Shell
from nbcluster.trainer.execution import Executor

_REPLICAS, _TOLERANCE = 2, 1e-4
# 11 rows in batches of 5: the replicas get unequal parts, and one gets none of the last.
_PRELUDE = """
import keras, numpy as np, tensorflow as tf
from keras import layers, optimizers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(11, 3)).astype("float32"), rng.integers(0, 2, 11)
tokens, plain = rng.integers(0, 3, (11, 3)), {"epochs": 2, "shuffle": False, "verbose": 0}
def compiled(optimizer, *first):
    model = keras.Sequential([keras.Input((3,)), *first, layers.Dense(2, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
"""
# By what it covers: how the model is made, before it travels, and the cell that gives `out`.
CASES = {
    "fit with clipping, weight decay and validation": (
        (
            "compiled(optimizers.AdamW(0.1, weight_decay=0.1, global_clipnorm=0.1), "
            "layers.Dense(4, kernel_regularizer='l2'))"
        ),
        "model.fit(x, y, batch_size=5, validation_data=(x, y), **plain).history",
    ),
    "fit of a masked loss on a data set": (
        (
            "compiled(optimizers.SGD(0.5, gradient_accumulation_steps=2), "
            "layers.Embedding(3, 2, mask_zero=True))"
        ),
        (
            "model.fit(tf.data.Dataset.from_tensor_slices((tokens, tokens % 2)).batch(5), **plain)"
            ".history"
        ),
    ),
    "synchronized batch normalization, evaluate and predict": (
        "compiled(optimizers.SGD(0.1), layers.BatchNormalization(synchronized=True))",
        (
            "[model.fit(x, y, batch_size=6, **plain).history, model.evaluate(x, y, verbose=0), "
            "model.predict(x, batch_size=5, verbose=0)]"
        ),
    ),
}


class _BrokenError(Exception):
    pass


class _Worker:
    """Takes the trainer's reports."""

    finished: Finished
    on_debugging: Callable[[Release], None]

    def send(self, report: object) -> None:
        if isinstance(report, Finished):
            self.finished = report
            # A cell that has raised would wait for a post mortem.
            self.on_debugging(Release(report.run))


@contextmanager
def _trying(part: str) -> Iterator[None]:
    # For whoever ends a check that hangs.
    print(f"\n{part}", flush=True)
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, _BrokenError) else _with_place(error)
        raise _BrokenError(f"{part} broke ({' '.join(reason.split())[:500]})") from None


def _with_place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [f for f in frames if "nbcluster" in f.filename and "core/overrides" not in f.filename]
    return f"{type(error).__name__}: {error}, at {Path(ours[-1].filename).name}:{ours[-1].lineno}"


def _cell(case: str) -> str:
    return f"out = {CASES[case][1]}"


def _notebook(case: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(f"{_PRELUDE}\nmodel = {CASES[case][0]}", namespace)
    return namespace


def _numbers(namespace: dict[str, Any]) -> dict[str, np.ndarray]:
    flatten = namespace["keras"].tree.flatten
    parts = {"the weights": namespace["model"].get_weights(), "the logs": namespace["out"]}
    return {name: np.concatenate(list(map(np.ravel, flatten(p)))) for name, p in parts.items()}


def _order(case: str, namespace: dict[str, Any], blobs: BlobStore) -> tuple[Execute, list[object]]:
    packer = InputPacker(ast.parse(_cell(case)), namespace, [], 2**30, {})
    spec = RunSpec(
        *(case, case, "", "", _cell(case), "<check>", packer.seal(blobs.add), [], [], [], []),
        workers=(1, 1),
        strategy="mirrored",
        seed=0,
        limits=Limits(2**30, 2**20, 60, checkpoint_share=0),
        cpu_devices=_REPLICAS,
        in_place=True,
    )
    return Execute(spec, Placement("", 0), ["127.0.0.1:0"]), list(packer.anchors.values())


def check() -> None:
    config = import_module("tensorflow").config
    replicas = [config.LogicalDeviceConfiguration()] * _REPLICAS
    config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], replicas)
    blobs, wanted, sent = BlobStore(Path("blobs").absolute()), {}, {}
    for case in CASES:
        with _trying(f"stock Keras's {case}"):
            exec(_cell(case), stock := _notebook(case))
            wanted[case] = _numbers(stock)
        with _trying("sending a model"):
            sent[case] = (namespace := _notebook(case)), *_order(case, namespace, blobs)
    with _trying("installing the overrides"):
        backend = import_module("nbcluster.trainer.backends.tensorflow.backend").Backend()
    worker = _Worker()
    executor = Executor(cast(Channel, worker), blobs, Shell(), [], backend, "tensorflow")
    for case, (namespace, order, anchors) in sent.items():
        with _trying(case):
            executor.execute(order, Inbox())
            if failure := (outcome := worker.finished.outcome).failure:
                raise _BrokenError(cause_of(failure))
            assert outcome.values
            Results.open(outcome.values, blobs.open, namespace, anchors).merge(namespace)
            for name, found in _numbers(namespace).items():
                if not (gap := np.abs(found - wanted[case][name]).max()) < _TOLERANCE:
                    raise _BrokenError(f"{name} differ from one process's by {gap:.2g}")


def main(verdict: Path) -> None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        check()
    except _BrokenError as error:
        verdict.write_text(str(error))
    else:
        verdict.write_text("")
    # TensorFlow is slow to shut down.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
