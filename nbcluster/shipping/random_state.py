"""The global random generators that someone has seeded. A cell goes on from where they stand.

The others follow the run's seed, so that `--seed` with the one that was shown repeats the run.
"""

import functools
import random
import sys
from typing import Any

import numpy as np

from nbcluster.shipping import kinds

State = dict[str, Any]
# Those of libraries that the cell has yet to import.
_waiting: State = {}
_GUESTS = ("tensorflow", "torch")


class _Python:
    """Python's generator cannot tell whether it was seeded, so `watch` notes that."""

    is_seeded = False
    seedings = 0
    # Where runs' seeds then come from. Drawing from its own numbers would shift the cell's.
    run_seeds = random.Random()


@functools.cache
def watch() -> None:
    original = random.seed

    @functools.wraps(original)
    def seed(a: Any = None, version: int = 2) -> None:
        original(a, version)
        _Python.is_seeded, _Python.seedings = a is not None, _Python.seedings + 1
        _Python.run_seeds.setstate(random.getstate())

    # So that it pickles by name.
    seed.__qualname__ = "seed"
    _Python.run_seeds.setstate(random.getstate())
    random.seed = seed


def seedings() -> int:
    return _Python.seedings


def seed_unnoticed(seed: int) -> None:
    """A run's own seed is not one to hand on to later cells."""
    _waiting.clear()
    random.seed(seed)
    _Python.is_seeded = False
    np.random.mtrand.set_bit_generator(np.random.MT19937())
    np.random.set_state(np.random.RandomState(seed).get_state())


def draw_seed(limit: int) -> int:
    return (_Python.run_seeds if "python" in capture() else random).randrange(limit)


def _libraries() -> dict[str, Any]:
    """By the framework's name, since these states are stored with a run."""
    return {library.__name__.rpartition(".")[2]: library for library in kinds.frameworks()}


def capture() -> State:
    states = {name: library.random_state() for name, library in _libraries().items()}
    # `keras.utils.set_random_seed` seeds all, perhaps before we were there to see it.
    by_keras = states.get("keras") is not None
    if by_keras or _Python.is_seeded:
        states["python"] = random.getstate()
    if by_keras or np.random.mtrand.get_bit_generator().seed_seq is None:
        name, key, *rest = np.random.get_state()
        states["numpy"] = name, np.asarray(key).tolist(), *rest
    return {name: state for name, state in states.items() if state is not None}


def apply_waiting(library: str) -> None:
    if library in _waiting:
        apply({library: _waiting.pop(library)})


def apply(states: State) -> None:
    _waiting.update(
        {name: states[name] for name in _GUESTS if name in states and name not in sys.modules}
    )
    for name, library in _libraries().items():
        if name in states:
            library.set_random_state(states[name])
    if "python" in states:
        random.setstate(states["python"])
        _Python.is_seeded = True
    if "numpy" in states:
        # Only this marks it as seeded.
        np.random.seed(0)
        np.random.set_state(states["numpy"])


def moved(by_the_run: State, before: State, seed: int) -> State:
    """What the cell has advanced or seeded, less what only follows the run's own seed, as
    PyTorch's generator does. A framework's state begins with its seed."""
    own = {name: state[0] for name, state in by_the_run.items() if before.get(name) == state}
    # It got the run's seed as the cell imported it.
    own |= {} if "torch" in before else {"torch": seed}
    now = capture().items()
    return {name: s for name, s in now if before.get(name) != s and own.get(name) != s[0]}


def take_back(sent: State, returned: State) -> None:
    """A generator that the notebook has used meanwhile stays as it is."""
    now = capture()
    apply({name: state for name, state in returned.items() if now.get(name) == sent.get(name)})
