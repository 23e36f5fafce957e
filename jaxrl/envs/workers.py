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
_START = "import sys; sys.path[:] = sys.argv[1:]; from jaxrl.envs.workers import serve; serve()"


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
        self.close = weakref.finalize(self, _end, self.process)

    def send(self, method: str, *arguments: Any) -> None:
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
        if error is not None:
            raise error
        return answer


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


def _end(process: Any) -> None:
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    try:
        process.wait(_GRACE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
