"""Calls an object's methods by messages, either in a worker process or in this process.

A worker is a new interpreter. Forking is unsafe while JAX's threads run, and `multiprocessing`
would run the user's script again in each worker.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import weakref
from typing import Any

import cloudpickle

_GRACE = 5.0  # seconds for a worker's environments to close
# A scheduler sends SIGTERM to every process of a job, but the run needs its workers in order to
# stop cleanly. A simulator's own processes would inherit SIG_IGN, so the worker sets a handler that
# does nothing.
_START = (
    "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: None); "
    "sys.path[:] = sys.argv[1:]; from jaxrl.envs.workers import serve; serve()"
)
# The guard's standard input closes when this process ends, however it ends. The guard then kills
# the worker's process group. A thread in the worker could not do that if the simulator hangs while
# it holds the interpreter's lock.
_GUARD = "trap '' TERM; read _; sleep 2; kill -s KILL -- -$0 2>/dev/null"
_BUSY: set[Any] = set()  # the processes that owe an answer


class InProcess:
    """Holds an object in this process. The message "hold" makes it from a class and arguments."""

    held: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        if method == "hold":
            self.held, self.answer = arguments[0](*arguments[1:]), None
        else:
            self.answer = getattr(self.held, method)(*arguments)

    def receive(self) -> Any:
        return self.answer

    def close(self) -> None:
        if self.held is not None:
            self.held.close()


class Worker:
    """Like `InProcess`, but in a worker process, which ends when this process does.

    The worker computes between the calls to `send` and `receive`.
    """

    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},  # or it might take the accelerator's memory
            start_new_session=True,  # only the run gets Ctrl-C, and it stops its workers cleanly
        )
        self.close = weakref.finalize(self, _end, self.process, _guard(self.process))

    def send(self, method: str, *arguments: Any) -> None:
        _BUSY.add(self.process)
        with contextlib.suppress(BrokenPipeError):  # `receive` tells why
            _write(self.process.stdin, (method, arguments))

    def receive(self) -> Any:
        try:
            answer, error = pickle.loads(pickle.load(self.process.stdout))
        except (EOFError, pickle.UnpicklingError):
            self.close()
            code = self.process.returncode
            cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
            raise ChildProcessError(
                f"An environment's worker process died, with {cause}. "
                "A run folder can go on with `jaxrl resume`"
            ) from None
        _BUSY.discard(self.process)
        if error is not None:
            raise error
        return answer


def kill_busy_workers() -> None:
    """Kills the workers that owe an answer. Any thread may call this.

    A caller that is waiting for an answer then gets a `ChildProcessError`.
    """
    for process in list(_BUSY):
        _kill(process)


def serve() -> None:
    """Runs the main loop of a worker process."""
    requests, answers = (os.fdopen(os.dup(n), mode) for n, mode in ((0, "rb"), (1, "wb")))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what an environment prints must not be taken for an answer
    own = InProcess()
    with contextlib.closing(own), contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(requests)
            try:
                method, arguments = pickle.loads(request)
                own.send(method, *arguments)
                reply: tuple[Any, Any] = own.receive(), None
            except Exception as error:
                reply = None, _portable(error)
            _write(answers, reply)


def _write(pipe: Any, message: Any) -> None:
    """Writes a message as pickled bytes, so that it is read whole even if it cannot be loaded."""
    pickle.dump(cloudpickle.dumps(message), pipe)
    pipe.flush()


def _portable(error: Exception) -> Exception:
    """Returns the exception, or a stand-in if it cannot be pickled, with a traceback note."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a worker process:\n{text}")
    return error


def _guard(process: Any) -> Any:
    if os.name != "posix":
        return None
    command = ["/bin/sh", "-c", _GUARD, str(process.pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _kill(process: Any) -> None:
    """Kills a worker together with the processes that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()


def _end(process: Any, guard: Any) -> None:
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    try:
        process.wait(_GRACE)
    except subprocess.TimeoutExpired:
        _kill(process)
        process.wait()
    _BUSY.discard(process)
    if guard is not None:
        guard.kill()
        guard.communicate()
