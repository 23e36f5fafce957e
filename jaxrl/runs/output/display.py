"""Progress messages and warnings for long evaluations."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl.errors import warn
from jaxrl.training.evaluation import onlooker

EVALUATION_SILENCE = 10.0


def warn_if_cut(lengths: np.ndarray, limit: int) -> None:
    if cut := np.count_nonzero(lengths >= limit):
        warn(
            f"{cut} of {lengths.size} episodes were cut after {limit:,} steps. Set another limit "
            "with --eval-max-length, or give the environment a time limit, such as Gymnasium's "
            "option max_episode_steps."
        )


@contextlib.contextmanager
def evaluating(say: Callable[[str], None], limit: int) -> Iterator[None]:
    """Reports regularly during an evaluation. A compiled one can report only the elapsed time."""
    ended, began = threading.Event(), time.monotonic()
    latest: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=1)

    def report() -> None:
        while not ended.wait(EVALUATION_SILENCE):
            line = f"Evaluating for {time.monotonic() - began:.0f} s"
            for step, over in latest.copy():
                line += f", at step {int(step):,} with {np.sum(over)} of {len(over)} episodes over"
            say(f"{line}. The cut is at {limit:,} steps (--eval-max-length).")

    token = onlooker.set(lambda *now: latest.append(now))
    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        onlooker.reset(token)
