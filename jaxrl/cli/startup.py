"""Process-wide settings, which only the command line may change. The user's own always win."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput

_HEARTBEAT_SECONDS = 30


def configure(arguments: Sequence[str]) -> None:
    """Turns the compilation cache on, gives each core a CPU device, and finds local modules."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    alone = not {"--coordinator", "--distributed"} & set(words)
    if alone and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        flag = f"--xla_force_host_platform_device_count={cores}"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()
    # Only on request: libraries try optional imports, which a stranger's run folder could answer.
    if any(flag == "--env" and names_code(name) for flag, name in itertools.pairwise(words)):
        sys.path.append(os.getcwd())


@dataclasses.dataclass
class Cluster:
    """Training on several hosts. Start the same command on each."""

    distributed: bool = False
    """Find the other processes through SLURM or the TPU runtime."""
    coordinator: str | None = None
    """HOST:PORT of the first process, in place of --distributed."""
    num_processes: int | None = None
    """How many processes there are."""
    process_id: int | None = None
    """This one's number, from 0."""

    def join(self) -> None:
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if not self.distributed and not any(given):
            return
        if not self.distributed and not all(given):
            raise BadInput("Give --coordinator, --num-processes and --process-id together.")
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method=None if self.distributed else "deactivate",
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            )
        except (ValueError, TypeError) as error:
            raise BadInput(
                f"Cannot join a cluster: {error} "
                "Check --coordinator HOST:PORT, --num-processes and --process-id."
            ) from None
