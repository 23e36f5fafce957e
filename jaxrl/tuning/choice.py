"""Which tricks are on. They are read while tracing, and `jit` traces anew when they change."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

from jaxrl.tuning.devices import usable_cores


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are the plain forms."""

    summed_products: bool = False  # narrow and tiny products are multiply-and-sum
    transposed_gradients: bool = False  # a kernel's gradient comes from a transposed copy
    sliced_convolutions: bool = False
    rational_tanh: bool = False
    pairs: bool = False  # actor and critic are one batched product
    narrow: int = 0  # a reduction over up to this many entries is written out
    flat_weights: bool = False
    packed_rollouts: bool = False  # a rollout carries one table
    early_resets: bool = False  # a window's resets are drawn before its scan
    skips: bool = False  # an instruction's padding and repeats are not read
    reset_work: int | None = None  # costly resets are made only when due, about this much at once
    costly_reset: int = 20_000  # the numbers that such a reset computes, at least
    log_depth: bool = False  # of sums over time
    rollout_unroll: int = 1
    fit_unroll: int = 1
    memory_unroll: int = 1
    options: tuple[tuple[str, Any], ...] = ()  # for the compiler
    one_off_options: tuple[tuple[str, Any], ...] = ()  # for a program that runs only once
    threads: bool = False  # several share each kernel, unless `for_program` finds no use for them
    rollout_envs: int | None = None  # within a rollout: how many environments a `vmap` hides

    def replace(self, **changes: Any) -> "Tuning":
        return dataclasses.replace(self, **changes)


PLAIN = Tuning()
# It compiles the initialisation in a fifth of the time, but jax 0.11 no longer has it.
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
# What only a timing on the device itself can judge, as changes to its defaults. None of the options
# for a GPU has run on one, so none is a default.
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
    """The tunings that suit a platform, by name. By default it is JAX's own."""
    platform = platform or jax.default_backend()
    default = default_for(platform)
    changed = {name: default.replace(**each) for name, each in _VARIANTS.get(platform, {}).items()}
    return {"default": default, "plain": PLAIN, **changed}


def current() -> Tuning:
    """The tricks in force: those of JAX's default backend, unless `using` says otherwise."""
    return _chosen.value or default_for(jax.default_backend())


def using(tuning: Tuning) -> AbstractContextManager[None]:
    return _chosen(tuning)


def for_program(rows: float, devices: int) -> Tuning:
    """The tricks in force, suited to how a program will load a CPU's cores.

    Args:
        rows: Those of one update, over all runs.
        devices: How many run the program at once.
    """
    tuning = current()
    if not tuning.threads or (devices < usable_cores() and rows >= _THREADED_ROWS):
        return tuning
    one_thread = "xla_disable_hlo_passes", "cpu-parallel-task-assigner"
    return tuning.replace(options=(*tuning.options, one_thread), threads=False)


def plain() -> AbstractContextManager[None]:
    """Within this block, whatever is traced or compiled takes no speed trick.

    The results are the same up to rounding, so a difference points to a fault in a trick.

    >>> from jaxrl import losses
    >>> with plain():
    ...     losses.discounted_returns([1.0, 1.0], [False, True], gamma=0.5).tolist()
    [1.5, 1.0]
    """
    return using(PLAIN)
