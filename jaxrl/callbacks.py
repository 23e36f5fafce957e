"""Calls from a compiled program into Python, which keep their original exceptions.

XLA reduces an exception to text. `call_python` therefore stores the exception, and
`run_raising_host_errors` raises it again.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import io_callback

_raised: list[BaseException] = []


def call_python(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """Calls `function` when the program runs.

    `pmap` allows no ordered callbacks, so to order two calls, pass a result of one to the other.
    """

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            _raised[:] = [error]
            raise

    return io_callback(guarded, shapes, *arguments)


def run_raising_host_errors(program: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a program to its end, and re-raises any exception from its calls into Python."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _raised

    log = logging.getLogger("jax._src.callback")  # it would print the traceback a second time
    log.addFilter(is_news)
    _raised.clear()
    try:
        return jax.block_until_ready(program(*arguments))
    except Exception:
        if not _raised:
            raise
    finally:
        log.removeFilter(is_news)
    raise _raised.pop()
