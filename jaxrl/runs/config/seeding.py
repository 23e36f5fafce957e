"""Seeds the global random generators of NumPy and Python, which many environments use."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(seed: int, *stream: int) -> Iterator[None]:
    """Seeds `np.random` and `random` for the block, and then restores the caller's states.

    Different values of `stream` give independent draws for one seed.
    """
    numpy_state, python_state = np.random.get_state(), random.getstate()
    words = np.random.SeedSequence(seed, spawn_key=stream).generate_state(8)
    np.random.seed(words[:4])
    random.seed(words[4:].tobytes())
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
