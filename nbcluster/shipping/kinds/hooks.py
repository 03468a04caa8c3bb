"""What a framework forgets, and we need in order to send its objects. It is noted as they are made
and used, whether the framework is already loaded or comes later."""

import functools
import inspect
import re
import sys
from typing import Any

import wrapt

DRAWS_AN_ORDER = re.compile("Shuffle|RandomDataset")


@functools.cache
def install() -> None:
    for module, method, hook in (
        ("tensorflow.python.ops.summary_ops_v2", "_ResourceSummaryWriter.__init__", _note_folder),
        ("tensorflow.python.data.ops.iterator_ops", "OwnedIterator._create_iterator", _count_pass),
        ("keras", "Model.compile", _note_auto_jit),
    ):
        wrap = functools.partial(wrapt.wrap_function_wrapper, name=method, wrapper=hook)
        wrapt.register_post_import_hook(wrap, module)


def _note_folder(original: Any, writer: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    writer.nbcluster_folder = getattr(kwargs.get("init_op_fn"), "keywords", {}).get("logdir")


def _note_auto_jit(original: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """`jit_compile="auto"` is settled at once, by the devices of this machine."""
    result = original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    is_auto = given.get("jit_compile", "auto") == "auto" and not model.run_eagerly
    vars(model)["_auto_jit_compile"] = model._jit_compile if is_auto else None
    return result


def _count_pass(original: Any, iterator: Any, args: Any, kwargs: Any) -> None:
    """A reshuffle draws its next order whenever an iterator is made."""
    original(*args, **kwargs)
    if sys.modules["tensorflow"].executing_eagerly():
        count_pass(*args, **kwargs)


def count_pass(dataset: Any) -> None:
    for shuffle in filter(draws_an_order, stages(dataset)):
        vars(shuffle)["_passes"] = passes(shuffle) + 1


def passes(stage: Any) -> int:
    return int(vars(stage).get("_passes", 0))


def advance(stage: Any, count: int) -> None:
    """Bring a shuffle to where that many passes leave it. No element is read."""
    while passes(stage) < count:
        iter(stage)


def stages(dataset: Any) -> list[Any]:
    """Each once, and after all that it reads from."""
    found: dict[int, Any] = {}

    def visit(stage: Any) -> None:
        if id(stage) not in found:
            parts = vars(stage).get("_parts")
            for source in [parts] if parts is not None else stage._inputs():
                visit(source)
            found[id(stage)] = stage

    visit(dataset)
    return list(found.values())


def variables(dataset: Any) -> list[Any]:
    """Those that its functions use, also where it has travelled."""
    found = []
    for stage in stages(dataset):
        found += [v for wrapper in stage._functions() for v in wrapper.function.variables]
        found += vars(stage).get("_shipped", ())
    return found


def operations(stage: Any) -> list[str]:
    """A data set that has travelled is one stage, and lists the operations of its graph."""
    names: list[str] = vars(stage).get("_operations", [type(stage).__name__])
    return names


def draws_an_order(stage: Any) -> bool:
    return any(map(DRAWS_AN_ORDER.search, operations(stage)))
