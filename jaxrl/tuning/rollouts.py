"""The scan over a window's steps, where kernels are so small that their number sets the speed."""

from typing import Any

import jax

from jaxrl.tuning import scans
from jaxrl.tuning.choice import acting, current
from jaxrl.tuning.tables import scan_tabulated


def scan(step: scans.Step, start: Any, inputs: Any, length: int, envs: int) -> tuple[Any, Any]:
    """`jax.lax.scan`, where every array that is carried or put out has a leading axis of `envs`."""
    tuning = current()
    form = scan_tabulated if envs <= tuning.packed_envs else scans.scan
    with jax.named_scope("rollout"), acting(envs):
        return form(step, start, inputs, length, tuning.rollout_unroll)


def scan_stepwise(
    step: scans.Step, start: Any, inputs: Any, length: int, envs: int
) -> tuple[Any, Any]:
    """The same for a step that is heavy or waits for the host, which no packing would speed up."""

    def storing_late(carry: Any, row: Any) -> tuple[Any, Any]:
        return jax.lax.optimization_barrier(step(carry, row))

    with jax.named_scope("rollout"), acting(envs):
        return scans.scan(
            storing_late if current().late_outputs else step, start, inputs, length, 1
        )
