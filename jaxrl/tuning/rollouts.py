"""The scan over a window's steps, where kernels are so small that their number sets the speed."""

from typing import Any

from jaxrl.tuning import scans
from jaxrl.tuning.choice import acting, current
from jaxrl.tuning.tables import scan_tabulated

_RESET_BYTES, _WINDOW_RESET_BYTES = 256, 16 * 2**20


def resets_early(state_bytes: int, length: int, envs: int) -> bool:
    """Whether to draw a whole window's resets in one batch before the scan.

    They must be small, each or together. Either way they are the same resets.
    """
    small = state_bytes <= max(_RESET_BYTES * envs, _WINDOW_RESET_BYTES // length)
    return current().early_resets and small


def scan(
    step: scans.Step, start: Any, inputs: Any, length: int, envs: int, on_host: bool
) -> tuple[Any, Any]:
    """`jax.lax.scan`, where every array that is carried or put out has a leading axis of `envs`."""
    tuning = current()
    form = scan_tabulated if envs <= tuning.packed_envs and not on_host else scans.scan
    with acting(envs):
        return form(step, start, inputs, length, 1 if on_host else tuning.rollout_unroll)
