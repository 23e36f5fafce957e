"""An object in another process, or in this one, whose methods are called by messages.

A worker is a new interpreter. Forking is unsafe beside JAX's threads, and `multiprocessing` would
run the user's script again in each worker.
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
# A scheduler sends SIGTERM to every process of a job, and the run needs its workers to stop in good
# order. A simulator's own processes would inherit SIG_IGN, so a handler that does nothing is set.
_START = (
    "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: None); "
    "sys.path[:] = sys.argv[1:]; from jaxrl.envs.workers import serve; serve()"
)
# Its input ends with this process, however that ends. It then kills a worker's process group. A
# thread in the worker could not, if the simulator hangs while it holds the interpreter's lock.
_GUARD = "trap '' TERM; read _; sleep 2; kill -s KILL -- -$0 2>/dev/null"
_BUSY: set[Any] = set()  # the processes that owe an answer


class InProcess:
    """The message "hold" makes the object, from a class and its arguments."""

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
    """Like `InProcess`, but it works between `send` and `receive`. It ends with this process."""

    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},  # or it might take the accelerator's memory
            start_new_session=True,  # Ctrl-C is for the run, which stops its workers in good order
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
    """Whoever waits for an answer then gets a `ChildProcessError`. Any thread may call it."""
    for process in list(_BUSY):
        _kill(process)


def serve() -> None:
    """A worker's life."""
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
    """As bytes within a pickle, so that a message that cannot be loaded is still read whole."""
    pickle.dump(cloudpickle.dumps(message), pipe)
    pipe.flush()


def _portable(error: Exception) -> Exception:
    """The exception itself if it survives pickling, with its traceback as a note."""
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
    """With the processes that it has started."""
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
