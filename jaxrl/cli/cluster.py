"""The flags for training with several processes."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping

import jax

from jaxrl.cli import Failure, compilation_cache
from jaxrl.cli.startup import set_cpu_devices
from jaxrl.errors import BadInput, warn
from jaxrl.tuning.devices import local_gpus

_HEARTBEAT_SECONDS = 30


@dataclasses.dataclass
class Cluster:
    """Train on several machines. Start the same command on each of them."""

    distributed: bool = False
    """Find the other processes through SLURM or the TPU runtime."""
    coordinator: str | None = None
    """The first process's address as HOST:PORT. Use this instead of --distributed."""
    num_processes: int | None = None
    """The total number of processes."""
    process_id: int | None = None
    """The index of this process, starting from 0."""

    def flags(self) -> list[str]:
        """Returns the command-line arguments that reproduce these options."""
        given = {k: x for k, x in vars(self).items() if x is not None and k != "distributed"}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        return ["--distributed"] * self.distributed + words

    def join(self) -> None:
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if not self.distributed and not any(given):
            return
        if not self.distributed and not all(given):
            raise BadInput("Give --coordinator, --num-processes and --process-id together.")
        if self.coordinator is not None and not _is_address(self.coordinator):
            raise BadInput(
                f"--coordinator is {self.coordinator!r}, but must be HOST:PORT, with a port from 1 "
                "to 65535, such as host0:1234."
            )
        count, number = self.num_processes, self.process_id
        if count is not None and number is not None and not 0 <= number < count:
            raise BadInput(f"--process-id is {number}, but must be from 0 and below {count}.")
        set_cpu_devices(1)  # the processes on a host share its cores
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
        compilation_cache.write_in_this_process()
        if self.distributed and (gpus := local_gpus()):
            warn_if_idle(os.environ, gpus)


@contextlib.contextmanager
def reporting_loss(resume_command: str) -> Iterator[None]:
    """Reports a failed exchange with another process as one short message."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either, so the text is checked
        if isinstance(error, BadInput) or "Gloo" not in str(error):
            raise
        raise Failure(
            "Another process of the cluster has ended, or cannot be reached. To continue from "
            f"the last checkpoint, start all of them again, this one with:\n  {resume_command}"
        ) from None


def warn_if_idle(variables: Mapping[str, str], own_gpus: int) -> None:
    """Warns, in a node's first task, if some of the node's GPUs will be unused.

    Under SLURM, JAX gives each task one GPU, however many the node has.
    """
    gpus, layout = (variables.get(f"SLURM_{x}") for x in ("GPUS_ON_NODE", "STEP_TASKS_PER_NODE"))
    if not gpus or not layout or variables.get("SLURM_LOCALID") != "0":
        return
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)  # "4(x2),3" stands for 4, 4, 3
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if (used := own_gpus * tasks[int(variables["SLURM_NODEID"])]) < int(gpus):
        warn(
            f"Only {used} of this node's {gpus} GPUs will be used, since JAX gives each SLURM task "
            f"one. Ask for --ntasks-per-node={gpus}."
        )


def _is_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and port.isascii() and port.isdecimal() and 0 < int(port) < 2**16
