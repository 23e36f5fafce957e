"""Stops training between compiled calls, on a signal or a request, in all processes together."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.envs.workers import kill_busy_workers

_PATIENCE = 3.0  # seconds for a run to end by itself after a second Ctrl-C


class Stop(Exception):
    """Raise this in a callback to end a run early.

    The run is saved and evaluated, and can be resumed later.
    """


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets. A second Ctrl-C interrupts at once."""
    requested, signalled = threading.Event(), threading.Event()

    def handle(number: int, frame: Any) -> None:
        signalled.set()
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    try:
        with _handled(handle), _watched():
            yield requested
    except (ChildProcessError, ConnectionError, EOFError) as error:
        if signalled.is_set():  # the signal has also ended a simulator's process
            raise KeyboardInterrupt from error
        raise


@contextlib.contextmanager
def abandonable() -> Iterator[None]:
    """Lets SIGINT or SIGTERM end the block at once, unless other processes would have to wait."""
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


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """Listens for signals on a thread.

    Python runs no signal handler while a compiled program waits for a simulator.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), over = socket.socketpair(), threading.Event()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, over), daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        over.set()
        writer.close()


def _watch(signals: socket.socket, over: threading.Event) -> None:
    """On a second Ctrl-C, kills the busy workers, and exits this process if that does not help."""
    heard = 0
    with signals:
        while number := signals.recv(1):
            heard += number[0] in (signal.SIGINT, signal.SIGTERM)
            if heard > 1 and number[0] == signal.SIGINT:
                kill_busy_workers()
                is_interactive = hasattr(sys, "ps1")  # exiting would lose more than the run
                if not is_interactive and not over.wait(_PATIENCE):
                    os.write(2, b"Interrupted. The last checkpoint is intact.\n")
                    os._exit(128 + signal.SIGINT)


def max_over_processes(*values: int) -> list[int]:
    """Returns each value's maximum over the processes, so that they all make the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
