"""How much memory there is, and how much a program will need, estimated without compiling it."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.extend.core import Literal, jaxprs_in_params

from jaxrl.tuning.choice import current

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The compiler keeps the operands and results of these in memory, and fuses all else into them.
_LIBRARY_CALLS = {"dot_general", "conv_general_dilated", "sort", "psum", "threefry2x32"}
_LOOPS = {"scan", "while", "cond"}
_KEEP_RESULT = ("reduce", "arg", "cum", "scatter", "dynamic_update_slice")
_VIEWS = {"reshape", "squeeze", "stop_gradient", "optimization_barrier", "transpose"}


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def device_memory() -> int:
    """The bytes that one device offers; for a CPU, the least that any limit leaves."""
    stats = jax.local_devices()[0].memory_stats() or {}
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    limits = [psutil.virtual_memory().total, *([] if container == "max" else [int(container)])]
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v`
        limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
        limits += [] if limit == psutil.RLIM_INFINITY else [_addresses_left(limit)]
    return stats.get("bytes_limit", min(limits))


@functools.cache
def _addresses_left(limit: int) -> int:
    """Measured once, so that a run's own arrays do not count against it twice."""
    return max(limit - psutil.Process().memory_info().vms, 0)


def shares_the_hosts_memory() -> bool:
    return jax.default_backend() == "cpu"


def separate_memories(devices: int) -> int:
    """A CPU's devices share one memory; an accelerator's each have their own."""
    return 1 if shares_the_hosts_memory() else devices


@dataclasses.dataclass(eq=False)
class _Value:
    size: int
    sources: tuple["_Value", ...] = ()
    stored: bool = True  # in memory, not fused into whatever reads it
    scratch: int = 0  # needed only while it is computed
    is_cast: bool = False


def peak_bytes(jaxpr: Any, outputs: int | None = None) -> int:
    """The most that is in memory at once, apart from the arguments.

    It follows the compiler in dropping what is unused or repeated, in fusing element-wise work, and
    in freeing an array after its last use. Only the first `outputs` results count as used.
    """
    values: dict[Any, _Value] = {}
    results = _walk(jaxpr, [_Value(0) for _ in jaxpr.invars], values)[:outputs]
    for result in results:
        result.stored = True
    reads: dict[_Value, set[_Value]] = {}  # the stored values that computing each one reads
    for value in values.values():
        reads[value] = {x for s in value.sources for x in ({s} if s.stored else reads[s])}
    order = list(values.values())
    if current().products != "gpu":
        return _peak(order, reads, results)
    # A GPU's compiler overlaps independent work, so its order lies between these two.
    depths: dict[_Value, int] = {}
    for value in order:
        depths[value] = 1 + max((depths.get(each, 0) for each in reads[value]), default=0)
    eager = sorted(order, key=depths.__getitem__)
    return (_peak(order, reads, results) + _peak(eager, reads, results)) // 2


def _peak(order: list[_Value], reads: dict[_Value, set[_Value]], results: list[_Value]) -> int:
    alive, peak = set(results), 0
    for value in reversed(order):
        if value in alive:
            alive |= reads[value]
            peak = max(peak, sum(each.size for each in alive) + value.scratch)
            alive.remove(value)
    return peak


def _walk(jaxpr: Any, arguments: list[_Value], values: dict[Any, _Value]) -> list[_Value]:
    """Adds each value to `values` in the order of computing, with calls written out."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variables: Any) -> list[_Value]:
        return [_Value(0) if isinstance(v, Literal) else known.get(v, _Value(0)) for v in variables]

    for equation in jaxpr.eqns:
        name, sources = equation.primitive.name, read(equation.invars)
        inner = list(jaxprs_in_params(equation.params))
        if name in _VIEWS:
            results = sources
        elif inner and name not in _LOOPS and len(inner[0].invars) == len(sources):
            results = _walk(inner[0], sources, values)
        else:
            results = _computed(equation, sources, inner, values)
        known.update(zip(equation.outvars, results, strict=False))
    return read(jaxpr.outvars)


def _computed(
    equation: Any, sources: list[_Value], inner: list[Any], values: dict[Any, _Value]
) -> list[_Value]:
    name = equation.primitive.name
    is_call, on_gpu = name in _LIBRARY_CALLS | _LOOPS, current().products == "gpu"
    for source in sources[: None if is_call else name == "gather"]:
        source.stored |= not (source.is_cast and name == "dot_general" and on_gpu)
    arrays = tuple(source for source in sources if source.size)
    scratch = max(map(peak_bytes, inner), default=0) if name in _LOOPS else 0
    stored = is_call or name.startswith(_KEEP_RESULT) or (name == "concatenate" and not on_gpu)
    results: list[_Value] = []
    for variable in equation.outvars:
        aval = variable.aval
        size = size_in_bytes(aval) if hasattr(aval, "shape") else 0
        is_cast = name == "convert_element_type" and bool(arrays)
        # Each result reads the one before, so that all of them are in memory together.
        value = _Value(size, (*arrays, *results[-1:] * stored), stored, scratch, is_cast)
        results.append(values.setdefault((aval, arrays) if is_cast else value, value))
    return results
