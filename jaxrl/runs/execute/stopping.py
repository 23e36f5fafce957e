"""Stopping at a chunk's end on a signal or by request, in step with the other processes."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


class Stop(Exception):
    """Raise it in a callback to end a run early. It is saved and evaluated, and can be resumed."""


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Gives an event that either signal sets. A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with _handled(handle):
        yield requested


@contextlib.contextmanager
def abandonable() -> Iterator[None]:
    """Either signal ends the block at once, unless other processes would be left waiting."""
    if jax.process_count() > 1:
        yield
        return
    with contextlib.suppress(KeyboardInterrupt), _handled(signal.default_int_handler):
        yield


@contextlib.contextmanager
def _handled(handle: Callable[[int, Any], Any]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes, so that they all decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
