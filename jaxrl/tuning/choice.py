"""Chooses the optimisations. They are read while tracing, and `jit` retraces when they change."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

from jaxrl.tuning.devices import usable_cores


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A choice of optimisations. By default, all of them are off."""

    summed_products: bool = False  # narrow and tiny matrix products use multiply-and-sum
    transposed_gradients: bool = False  # a kernel's gradient comes from a transposed copy
    sliced_convolutions: bool = False
    rational_tanh: bool = False
    pairs: bool = False  # the actor and the critic run as one batched matrix product
    narrow: int = 0  # a reduction over up to this many entries is unrolled
    flat_weights: bool = False
    packed_rollouts: bool = False  # a rollout's narrow arrays are packed into one table
    early_resets: bool = False  # a rollout's resets are computed before its scan
    skips: bool = False  # an instruction's padding and repeats are not read
    # Costly resets are computed only when needed, with about this much work at once.
    reset_work: int | None = None
    costly_reset: int = 20_000  # a reset is costly if it computes at least this many numbers
    log_depth: bool = False  # sums over time are computed in logarithmic depth
    rollout_unroll: int = 1
    fit_unroll: int = 1
    memory_unroll: int = 1
    options: tuple[tuple[str, Any], ...] = ()  # for the compiler
    one_off_options: tuple[tuple[str, Any], ...] = ()  # for a program that runs only once
    threads: bool = False  # several threads share each kernel, unless `for_program` turns that off
    rollout_envs: int | None = None  # within a rollout, the number of environments under `vmap`

    def replace(self, **changes: Any) -> "Tuning":
        return dataclasses.replace(self, **changes)


PLAIN = Tuning()
# This option compiles the initialisation in a fifth of the time, but jax 0.11 no longer has it.
_OLD_GENERATOR = [("xla_cpu_use_fusion_emitters", False)] * (jax.__version_info__ < (0, 11))
_EVERYWHERE = Tuning(narrow=8, flat_weights=True, early_resets=True)
_ACCELERATOR = _EVERYWHERE.replace(packed_rollouts=True, log_depth=True, reset_work=2**28)
_BY_PLATFORM = {
    "cpu": _EVERYWHERE.replace(
        transposed_gradients=True,
        sliced_convolutions=True,
        rational_tanh=True,
        skips=True,
        threads=True,
        reset_work=2**19,
        costly_reset=10_000,
        options=(
            ("xla_cpu_prefer_vector_width", 512),
            # Level 3 takes a quarter longer to compile, and gives no faster code.
            ("xla_backend_optimization_level", 2),
            # The default order exposes many small operations at once, which XLA then hands
            # between threads.
            ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
        ),
        one_off_options=(("xla_backend_optimization_level", 0), *_OLD_GENERATOR),
    ),
    "gpu": _ACCELERATOR.replace(
        summed_products=True,
        pairs=True,
        rollout_unroll=4,
        memory_unroll=4,
    ),
}

_GRAPHS = (
    "xla_gpu_enable_command_buffer",
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
)
# Changes to a platform's defaults that only a timing on the device itself can judge. None of the
# compiler options for a GPU has been run on one, so none is a default.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "cpu": {"paired": {"pairs": True}},
    "gpu": {
        "rolled": {"rollout_unroll": 1, "memory_unroll": 1},
        "unrolled": {"rollout_unroll": 16, "memory_unroll": 16, "fit_unroll": 4},
        "unpaired": {"pairs": False},
        "graphs": {"options": (_GRAPHS, ("xla_disable_hlo_passes", "dynamic-slice-annotator"))},
        "long-graphs": {"options": (_GRAPHS, ("xla_gpu_command_buffer_unroll_loops", True))},
    },
}
TuningName = Literal[
    "default",
    "plain",
    "whole",
    "rolled",
    "unrolled",
    "paired",
    "unpaired",
    "graphs",
    "long-graphs",
]

_THREADED_ROWS = 4096  # in a smaller update, waking a thread takes longer than any kernel

_chosen = jax.make_user_context(None)


def default_for(platform: str) -> Tuning:
    return _BY_PLATFORM.get(platform, _ACCELERATOR)


def variants(platform: str | None = None) -> dict[str, Tuning]:
    """Returns the tunings that suit a platform, by name. The default is JAX's default backend."""
    platform = platform or jax.default_backend()
    default = default_for(platform)
    changed = {name: default.replace(**each) for name, each in _VARIANTS.get(platform, {}).items()}
    return {"default": default, "plain": PLAIN, **changed}


def current() -> Tuning:
    """Returns the active optimisations: those set by `using`, or else the default backend's."""
    return _chosen.value or default_for(jax.default_backend())


def using(tuning: Tuning) -> AbstractContextManager[None]:
    return _chosen(tuning)


def for_program(rows: float, devices: int) -> Tuning:
    """Returns the active optimisations, adjusted to how a program will load a CPU's cores.

    Args:
        rows: The number of samples in one update, summed over all runs.
        devices: The number of devices that run the program at once.
    """
    tuning = current()
    if not tuning.threads or (devices < usable_cores() and rows >= _THREADED_ROWS):
        return tuning
    one_thread = "xla_disable_hlo_passes", "cpu-parallel-task-assigner"
    return tuning.replace(options=(*tuning.options, one_thread), threads=False)


def plain() -> AbstractContextManager[None]:
    """Within this block, everything is traced and compiled without jaxrl's optimisations.

    The results are the same up to rounding, so a difference points to a bug in an optimisation.

    >>> from jaxrl import losses
    >>> with plain():
    ...     losses.discounted_returns([1.0, 1.0], [False, True], gamma=0.5).tolist()
    [1.5, 1.0]
    """
    return using(PLAIN)
