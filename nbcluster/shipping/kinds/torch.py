"""How PyTorch's modules, optimizers and loaders travel. Imported only where PyTorch already is."""

import functools
import math
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from nbcluster import incell
from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping import kinds, paths, remote_values
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, constant, replace_attributes, torch_shards, torch_tensors

# By name, since importing these takes seconds, or loads TensorFlow.
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_WRITER = "torch.utils.tensorboard.writer.SummaryWriter"


def kind_of_type(cls: type) -> Kind | None:
    if cls in torch_tensors.KINDS:
        return torch_tensors.KINDS[cls]
    if sharded := torch_shards.kind_of_type(cls):
        return sharded
    if cls is DistributedSampler:
        return _SAMPLER
    if _is_wrapper(cls):
        return _WRAPPER
    if is_writer(cls):
        return constant(_reduce_writer)
    if issubclass(cls, Dataset):
        return replace(kinds.kind_by_pickling(cls), strings=_dataset_paths)
    if not kinds.pickles_by_state(cls):
        return None
    return next((kind for match, kind in _KINDS if issubclass(cls, match)), None)


def settings() -> dict[str, Any]:
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.get_deterministic_debug_mode(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
    }


def apply_settings(values: dict[str, Any]) -> None:
    torch.set_default_dtype(getattr(torch, values["dtype"]))
    torch.set_deterministic_debug_mode(values["deterministic"])
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = values["cudnn"]
    if values["tf32"] != settings()["tf32"]:
        torch.set_float32_matmul_precision("high" if values["tf32"] else "highest")


def random_state() -> Any:
    """A seed that nobody chose has 64 random bits."""
    seed = torch.initial_seed()
    return (seed, torch.get_rng_state().numpy().tobytes()) if seed < 2**32 else None


def set_random_state(state: tuple[int, bytes]) -> None:
    # The generators of GPUs start from the same seed.
    if state[0] != torch.initial_seed():
        torch.manual_seed(state[0])
    torch.set_rng_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))


def unwrapped(module: Any) -> Any:
    """Without DistributedDataParallel, DataParallel and `torch.compile`."""
    while _is_wrapper(type(module)):
        module = module._modules["_orig_mod" if "_orig_mod" in module._modules else "module"]
    return module


def is_writer(cls: type) -> bool:
    return _descends_from(cls, _WRITER)


def _descends_from(cls: type, name: str) -> bool:
    return any(f"{base.__module__}.{base.__qualname__}" == name for base in cls.__mro__)


def _is_wrapper(cls: type) -> bool:
    parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    return issubclass(cls, parallel) or _descends_from(cls, _COMPILED)


def _reduce_wrapper(wrapper: Any) -> Reduction:
    """What the notebook has wrapped reaches the cell as it is."""
    if remote_values.store is None:
        return NotImplemented  # type: ignore[no-any-return]
    return _same, (unwrapped(wrapper),)


def _same(value: Any) -> Any:
    return value


def _empty(cls: type) -> Any:
    return object.__new__(cls)


def _by_contents(contents: Any, refill: Any, **more: Any) -> Kind:
    def reduce(value: Any) -> Reduction:
        return _empty, (_pickled_class(value),), contents(value), None, None, refill

    return Kind(reduce, contents, refill, **more)


def _pickled_class(value: Any) -> type:
    """`parametrize` gives a module a class of its own, which refuses to be pickled."""
    is_parametrized = "parametrizations" in vars(value).get("_modules", ())
    cls = torch_shards.plain_class(value)
    return cls.__base__ if is_parametrized else cls  # type: ignore[return-value]


def _module_contents(module: Any) -> tuple[type, Any]:
    cls: Any = _pickled_class(module)
    state = torch_shards.plain_state(cls.__getstate__(module))
    if isinstance(state, dict) and (added := added_by_accelerate(state)):
        state = {name: value for name, value in state.items() if name not in added}
    return cls, state


def added_by_accelerate(attributes: dict[str, Any]) -> list[str]:
    """With its mark, a module would never be wrapped again. Its `forward` has mixed precision."""
    names = [
        name for name in ("_is_accelerate_prepared", "_original_forward") if name in attributes
    ]
    return names + ["forward"] * ("_original_forward" in names and "forward" in attributes)


def _refill_module(module: Any, contents: tuple[type, Any]) -> None:
    # A lazy module changes class once it has run.
    module.__class__, state = contents
    compiled = vars(module).get("_compiled_call_impl")
    replace_attributes(module, {"_compiled_call_impl": compiled} if compiled else {})
    module.__setstate__(state)
    if names := list(vars(module).get("_modules", {}).get("parametrizations", ())):
        torch.nn.utils.parametrize._inject_new_class(module)
        for name in names:
            torch.nn.utils.parametrize._inject_property(module, name)


def _optimizer_contents(optimizer: Any) -> dict[str, Any]:
    """Its own pickling drops every attribute but three, such as those that LBFGS needs."""
    return dict(vars(optimizer)) | {"step": "step" in vars(optimizer)}


def _refill_optimizer(optimizer: Any, attributes: dict[str, Any]) -> None:
    attributes = dict(attributes)
    has_scheduler, own_step = attributes.pop("step"), vars(optimizer).get("step")
    replace_attributes(optimizer, attributes)
    optimizer._patch_step_function()
    if has_scheduler:
        optimizer.step = own_step or _step_for_scheduler(optimizer)


def _step_for_scheduler(optimizer: Any) -> Any:
    """A scheduler wraps `step` to learn that it was called, and warns if the wrapper is gone."""
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        owner._opt_called = True
        return type(owner).step(owner, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def _optimizer_weights(optimizer: Any) -> int:
    return sum(p.numel() * p.element_size() for g in optimizer.param_groups for p in g["params"])


def _loader_contents(loader: Any) -> dict[str, Any]:
    """One that a cell has shared out among its ranks comes back as it was before."""
    return dict(vars(vars(loader).get("unshared", loader))) | {"_iterator": None}


def _sampler_contents(sampler: Any) -> tuple[dict[str, Any], bool]:
    place = (sampler.rank, sampler.num_replicas)
    return dict(vars(sampler)), place == (incell.rank(), incell.world_size())


def _refill_sampler(sampler: Any, contents: tuple[dict[str, Any], bool]) -> None:
    """One that gave the sender its share gives the receiver its own. Left as it was, it would
    give every rank of the next cell rank 0's share, and the notebook a part of the data."""
    attributes, follows_the_rank = contents
    replace_attributes(sampler, attributes)
    if not follows_the_rank:
        return
    ranks = incell.world_size()
    if type(sampler) is DistributedSampler and ranks != sampler.num_replicas:
        share = len(sampler.dataset) / ranks
        sampler.num_samples = math.floor(share) if sampler.drop_last else math.ceil(share)
        sampler.num_replicas, sampler.total_size = ranks, sampler.num_samples * ranks
    sampler.rank = incell.rank()


def _reduce_own_sampler(sampler: Any) -> Reduction:
    """A subclass has its own arithmetic, so it fits only the number of ranks it was made for."""
    contents = dict(vars(sampler)), sampler.rank == incell.rank()
    return _empty, (type(sampler),), contents, None, None, _fill_own_sampler


def _fill_own_sampler(sampler: Any, contents: tuple[dict[str, Any], bool]) -> None:
    _refill_sampler(sampler, contents)
    if remote_values.store is not None and sampler.num_replicas != incell.world_size():
        raise ClusterError(
            f"A {type(sampler).__name__} that the cell uses was made for {sampler.num_replicas} "
            f"ranks, but the run has {incell.world_size()}. Make it inside the cell."
        )


def _dataset_paths(dataset: Any) -> list[str]:
    return list(paths.strings_in(list(getattr(dataset, "__dict__", {}).values())))


def _reduce_writer(writer: Any) -> Reduction:
    """It opens a new event file when it is next used."""
    closed = {"file_writer": None, "all_writers": None, "purge_step": None}
    return _empty, (type(writer),), vars(writer) | closed


_WRAPPER = Kind(_reduce_wrapper, unwrapped, lambda wrapper, module: None)
_SAMPLER = _by_contents(_sampler_contents, _refill_sampler)
_KINDS: list[tuple[Any, Kind]] = [
    (torch.nn.Module, _by_contents(_module_contents, _refill_module, is_model=True)),
    (
        torch.optim.Optimizer,
        _by_contents(
            _optimizer_contents, _refill_optimizer, is_model=True, weight_bytes=_optimizer_weights
        ),
    ),
    (DataLoader, _by_contents(_loader_contents, replace_attributes)),
    (DistributedSampler, replace(_SAMPLER, reduce=_reduce_own_sampler)),
]
