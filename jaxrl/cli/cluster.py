"""The flags that join this process to others."""

import dataclasses

import jax

from jaxrl.cli.startup import set_cpu_devices
from jaxrl.errors import BadInput

_HEARTBEAT_SECONDS = 30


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
