"""Gives each simulator its own state of `np.random` and `random`, since many draw from those."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalStreams:
    """Within `with`, the global generators continue this object's streams."""

    def __init__(self, seed: int) -> None:
        self.numpy, self.python = np.random.MT19937(seed), random.Random(seed).getstate()

    def __enter__(self) -> None:
        set_bit_generator(self.numpy)  # far quicker than copying its state
        random.setstate(self.python)

    def __exit__(self, *error: object) -> None:
        self.python = random.getstate()


@contextlib.contextmanager
def callers_streams_kept() -> Iterator[None]:
    """Restores the caller's global generators afterwards. Put it around any `GlobalStreams`."""
    numpy, python = get_bit_generator(), random.getstate()
    try:
        yield
    finally:
        set_bit_generator(numpy)
        random.setstate(python)
