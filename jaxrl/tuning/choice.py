"""Which tricks are on. They are read while tracing, and `jit` traces anew when they change."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

from jaxrl.tuning.devices import usable_cores


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are the plain forms."""

    products: Literal["plain", "cpu", "gpu", "columns"] = "plain"
    sliced_convolutions: bool = False
    sliced_envs: int = 0  # they are sliced too while acting in up to this many environments
    late_outputs: bool = False  # a step that calls the host stores its row after that call
    rational_tanh: bool = False
    paired_inputs: int | None = None  # from this many, actor and critic are one batched product
    narrow: int = 0  # a reduction over up to this many entries is written out
    flat_weights: bool = False
    piece_rows: int | None = None  # a minibatch is taken in pieces of this size
    runs_in_turn: bool = False  # runs that act together learn one after another
    packed_rows: bool = False  # a minibatch is gathered from one table
    packed_envs: int = 0  # a rollout of up to this many environments carries one table
    early_resets: bool = False
    skips: bool = False  # an instruction's padding and repeats are not read
    reset_work: int | None = None  # costly resets are made only when due, about this much at once
    log_depth: bool = False  # of sums over time
    rollout_unroll: int = 1
    fit_unroll: int = 1
    memory_unroll: int = 1
    options: tuple[tuple[str, Any], ...] = ()  # for the compiler
    hasty_options: tuple[tuple[str, Any], ...] = ()  # for a program that runs only once
    threads: bool = False  # several share each kernel, unless `for_program` finds no use for them
    acting: int | None = None  # within a rollout, its number of environments

    def replace(self, **changes: Any) -> "Tuning":
        return dataclasses.replace(self, **changes)


PLAIN = Tuning()
_EVERYWHERE = Tuning(narrow=8, flat_weights=True, packed_rows=True, early_resets=True)
_ACCELERATOR = _EVERYWHERE.replace(packed_envs=2**31, log_depth=True, reset_work=2**28)
_BY_PLATFORM = {
    "cpu": _EVERYWHERE.replace(
        products="cpu",
        sliced_convolutions=True,
        rational_tanh=True,
        skips=True,
        paired_inputs=256,  # a wide observation is then read once
        threads=True,
        reset_work=2**17,
        piece_rows=2048,  # their activations stay in the cores' caches
        packed_envs=16,  # with more, filling the table takes longer than the kernels it saves
        options=(
            ("xla_cpu_prefer_vector_width", 512),
            # Level 3 takes a quarter longer to compile, and gives no faster code.
            ("xla_backend_optimization_level", 2),
            # The default order exposes many small operations at once, which XLA then hands
            # between threads.
            ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
        ),
        hasty_options=(("xla_backend_optimization_level", 0),),
    ),
    "gpu": _ACCELERATOR.replace(
        products="gpu",
        paired_inputs=0,
        rollout_unroll=4,
        memory_unroll=4,
        sliced_envs=64,
        late_outputs=True,
    ),
}

_GRAPHS = (
    "xla_gpu_enable_command_buffer",
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
)
# What only a timing on the device itself can judge, as changes to its defaults. None of the options
# for a GPU has run on one, so none is a default.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "cpu": {
        "whole": {"piece_rows": None},
        "unpaired": {"paired_inputs": None},
    },
    "gpu": {
        "rolled": {"rollout_unroll": 1, "memory_unroll": 1},
        "unrolled": {"rollout_unroll": 16, "memory_unroll": 16, "fit_unroll": 4},
        "unpaired": {"paired_inputs": None},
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
    "unpaired",
    "graphs",
    "long-graphs",
]

_THREADED_ROWS = 4096  # in a smaller update, waking a thread takes longer than any kernel
_WORK_IN_TURN = 500_000  # enough to hide the cost of launching each run's kernels apart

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


def for_program(rows: float, devices: int, step_work: int = 0) -> Tuning:
    """The tricks in force, suited to how a program will load a CPU's cores.

    Args:
        rows: Those of one update, over all runs.
        devices: How many run the program at once.
        step_work: Rows x weights in one run's optimiser step, if several runs share a device.
    """
    tuning, shares_cores = current(), devices < usable_cores()
    if not tuning.threads or (shares_cores and rows >= _THREADED_ROWS):
        return tuning
    return tuning.replace(
        options=(*tuning.options, ("xla_disable_hlo_passes", "cpu-parallel-task-assigner")),
        # XLA hands a larger product to its thread pool, where it would only wait.
        piece_rows=tuning.piece_rows if shares_cores else tuning.piece_rows and 256,
        runs_in_turn=not shares_cores and step_work >= _WORK_IN_TURN,
        threads=False,
    )


def acting(envs: int) -> AbstractContextManager[None]:
    """Tells the networks how many environments a `vmap` hides from them."""
    return using(current().replace(acting=envs))


def plain() -> AbstractContextManager[None]:
    """Within this block, whatever is traced or compiled takes no speed trick.

    The results are the same up to rounding, so a difference points to a fault in a trick.

    >>> from jaxrl import losses
    >>> with plain():
    ...     losses.discounted_returns([1.0, 1.0], [False, True], gamma=0.5).tolist()
    [1.5, 1.0]
    """
    return using(PLAIN)
