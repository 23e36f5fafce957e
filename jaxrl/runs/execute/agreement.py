"""Checks that all processes of a cluster are about to train the same thing."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import BadInput
from jaxrl.runs.execute.stopping import max_over_processes


def check_same(values: Mapping[str, Any], fix: str) -> None:
    """Raises `BadInput` in every process, naming the first value in which two of them differ.

    Every process must call this function, which returns once all of them have.
    """
    if jax.process_count() == 1:
        return
    text = json.dumps({name: repr(value) for name, value in values.items()}).encode()
    padded = np.frombuffer(text.ljust(max_over_processes(len(text))[0]), np.uint8)
    first, *others = (json.loads(x.tobytes()) for x in multihost_utils.process_allgather(padded))
    for number, other in enumerate(others, 1):
        for name in first | other:
            if (one := first.get(name, "not set")) != (another := other.get(name, "not set")):
                raise BadInput(
                    f"{name} is {one} in process 0, but {another} in process {number}. {fix}"
                )
