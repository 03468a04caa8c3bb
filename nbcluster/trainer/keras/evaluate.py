"""`evaluate` and `predict`."""

from itertools import islice
from types import SimpleNamespace
from typing import Any

import keras

from nbcluster.keras_compat import filter_traceback, is_built, python_utils, step_for_callbacks
from nbcluster.trainer.keras import replicas, separability
from nbcluster.trainer.keras.epoch_iterator import EpochIterator
from nbcluster.trainer.keras.executions import executions
from nbcluster.trainer.keras.seam import Seam


@filter_traceback
def evaluate(seam: Seam, model: Any, given: SimpleNamespace) -> Any:
    if not (is_validation := given.kwargs.pop("_use_cached_eval_dataset", False)):
        replicas.meet(seam, model, "evaluate")
    model._assert_compile_called("evaluate")
    if given.kwargs:
        raise ValueError(f"Arguments not recognized: {given.kwargs}")
    if is_validation:
        epoch = model._eval_epoch_iterator
    else:
        epoch = EpochIterator(
            *(seam, given.x, given.y, given.sample_weight),
            batch_size=given.batch_size,
            steps_per_epoch=given.steps,
            steps_per_execution=model.steps_per_execution,
        )
    seam.build(model, epoch.peek)
    epoch.reset()
    callbacks, logs = callback_list(model, given, epoch), dict[str, Any]()
    seam.set_mode(model, training=False)
    model.make_test_function()
    model.stop_evaluating = False
    callbacks.on_test_begin()
    model.reset_metrics()
    for begin, end, logs, is_latest in executions(
        model.test_function, epoch, callbacks.on_test_batch_begin, callbacks.callbacks, "test"
    ):
        callbacks.on_test_batch_end(step_for_callbacks(begin, end), logs)
        if is_latest and model.stop_evaluating:
            break
    logs = python_utils.pythonify_logs(model._get_metrics_result_or_logs(logs))
    callbacks.on_test_end(logs)
    return logs if given.return_dict else model._flatten_metrics_in_order(logs)


@filter_traceback
def predict(seam: Seam, model: Any, given: SimpleNamespace) -> Any:
    """Ranks take turns at whole batches, so each output is just what one process gives."""
    gang = seam.gang
    # Callbacks and stateful layers must see every batch.
    needs_all = given.callbacks or separability.is_stateful(model)
    if takes_turns := gang.ranks > 1 and seam.can_take_turns(model) and not needs_all:
        replicas.meet(seam, model, "predict")
    epoch = EpochIterator(
        *(seam, given.x),
        batch_size=given.batch_size,
        steps_per_epoch=given.steps,
        steps_per_execution=1 if takes_turns else model.steps_per_execution,
        share="batches" if takes_turns else None,
    )
    callbacks, outputs = callback_list(model, given, epoch), {}
    seam.set_mode(model, training=False)
    model.make_predict_function()
    model.stop_predicting = False
    callbacks.on_predict_begin()
    with epoch.catch_stop_iteration():
        for begin, end, batches in epoch:
            callbacks.on_predict_batch_begin(begin)
            if not (drawn := list(islice(batches, epoch.steps_per_execution))):
                raise StopIteration
            if begin == 0 and takes_turns and (_generators(model) or not is_built(model)):
                # Every rank builds the model, and sees whether it draws.
                before = _positions(seam, model)
                outputs[begin] = model.predict_function([batch.whole() for batch in drawn])
                takes_turns = _positions(seam, model) == before
            elif not takes_turns or begin % gang.ranks == gang.rank:
                outputs[begin] = model.predict_function([batch.whole() for batch in drawn])
            callbacks.on_predict_batch_end(
                step_for_callbacks(begin, end), None if takes_turns else {"outputs": outputs[begin]}
            )
            if model.stop_predicting:
                break
    if takes_turns:
        outputs = {i: o for own in gang.gather_objects(outputs, "predict") for i, o in own.items()}
    callbacks.on_predict_end()
    if not outputs:
        raise ValueError("predict was given no data.")
    in_order = (outputs[index] for index in sorted(outputs))
    return keras.tree.map_structure(lambda *parts: seam.concatenate(parts), *in_order)


def _generators(model: Any) -> list[Any]:
    return [each for layer in model._flatten_layers() for each in layer._seed_generators]


def _positions(seam: Seam, model: Any) -> list[int]:
    """Of the generators that have drawn. A batch's numbers follow those of the batch before."""
    counts = (int(seam.read(each.state)[0][-1]) for each in _generators(model))
    return [count for count in counts if count]


def callback_list(
    model: Any, given: SimpleNamespace, batches: EpochIterator, epochs: int = 1, **options: Any
) -> Any:
    if isinstance(given.callbacks, keras.callbacks.CallbackList):
        return given.callbacks
    options |= {"verbose": given.verbose, "epochs": epochs, "steps": batches.num_batches}
    return keras.callbacks.CallbackList(
        given.callbacks, add_progbar=given.verbose != 0, model=model, **options
    )
