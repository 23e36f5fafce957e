"""The command line. Each command is a module, imported only when it runs."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence

from jaxrl import __version__
from jaxrl.errors import BadInput, unknown

COMMANDS = {
    "list": "Show the agents, environments and presets.",
    "train": "Train an agent: jaxrl train ppo --env CartPole-v1",
    "resume": "Continue a stopped run, or train it for longer.",
    "eval": "Evaluate a trained agent on new episodes, or record a video.",
    "plot": "Draw learning curves.",
    "compare": "Compare methods over tasks, with confidence intervals.",
    "study": "Tune several methods with the same budget, and compare them in tables.",
    "export": "Write a policy as one file, for JAX or for ONNX.",
    "bench": "Measure training speed.",
}
DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class Failure(Exception):
    """An error that ends a command with its message instead of a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"jaxrl {__version__}" if command == "--version" else _usage())
        return DONE
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        with _quick_imports():
            from jaxrl.cli.startup import configure

            configure()
            module = importlib.import_module(f"jaxrl.cli.{command}_command")
        return module.main(arguments)
    except BadInput as error:
        return _fail(f"error: {error}", BAD_INPUT)
    except Failure as error:
        return _fail(f"error: {error}", FAILED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        return _fail(f"error: {error.strerror or error}{where}. What was saved is intact.", FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    except Exception as error:
        if _is_out_of_memory(error):
            return _fail(
                "error: The memory ran out. What was saved is intact. Lower replay_size, num_envs "
                f"or --wave-size, or give the process more memory. {str(error)[:200]}",
                FAILED,
            )
        return _fail(traceback.format_exc(), FAILED)


def _is_out_of_memory(error: Exception) -> bool:
    """Recognises an out-of-memory error by its text, since JAX has no exception class for it."""
    words = "RESOURCE_EXHAUSTED", "Out of memory allocating"
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    """Keeps the garbage collector from scanning a new process's imports, which are never freed."""
    if "jax" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(50_000, 20, 20)  # tracing makes many objects, and hardly any cycles
        atexit.register(gc.freeze)  # otherwise Python would scan them all on exit


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr, flush=True)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # An orderly exit would wait for the processes that are waiting for this one.
        os._exit(status)
    return status


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items())
    return (
        "usage: jaxrl COMMAND [options]\n\nActor-critic reinforcement learning in JAX.\n\n"
        f"commands:\n{commands}\n\n`jaxrl COMMAND --help` lists a command's options."
    )
