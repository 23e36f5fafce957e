"""Caches compiled programs between commands.

If JAX_COMPILATION_CACHE_DIR is set, JAX's own cache settings are left alone.
"""

import contextlib
import copy
import os
import types
from pathlib import Path

import jax

from jaxrl.runs.store.tuned import cache_folder

MAX_BYTES = 2**30


def turn_on() -> None:
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # JAX's own limit fails on any entry that was written without it, and locks on every read.
    jax.config.update("jax_compilation_cache_max_size", -1)
    if (limit := int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", MAX_BYTES))) >= 0:
        prune(cache_folder(), limit)


def prune(folder: Path, limit: int) -> None:
    """Deletes the least recently used entries, until at most `limit` bytes are left."""
    entries = []
    for path in (*folder.rglob("*-cache"), *folder.rglob("xla_*_cache_dir/*.*")):
        with contextlib.suppress(OSError):  # another command may be pruning too
            stat = path.stat()
            entries.append((max(stat.st_atime, stat.st_mtime), stat.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def write_in_this_process() -> None:
    """Gives a process of a cluster its own cache. Call this before anything is compiled.

    JAX lets only process 0 write to the cache, which does not help a machine with another home
    folder. JAX has no setting for this, so its writing function is patched to see a process number
    of 0. No two processes share a folder, because entries are not written atomically.
    """
    from jax._src import compiler, distributed

    state, write = copy.copy(distributed.global_state), getattr(compiler, "_cache_write", None)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not state.process_id or write is None:
        return
    folder = cache_folder() / f"process-{state.process_id}"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    state.process_id = 0
    names = write.__globals__ | {"distributed": types.SimpleNamespace(global_state=state)}
    compiler._cache_write = types.FunctionType(write.__code__, names, None, write.__defaults__)
