"""Targets and means over a `Trajectory`. `values` are [T + 1, B], one for each time step."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.errors import check_divides
from jaxrl.learning.fit import device_share
from jaxrl.types import Metrics, PyTree, Spec, Trajectory


def window_gae(
    window: Trajectory,
    values: Array,
    gamma: ArrayLike,
    lam: ArrayLike,
    rewards: Array | None = None,
) -> tuple[Array, Array]:
    """Returns [T, B] GAE advantages and value targets. `rewards` overrides the rollout's own."""
    after = window.after
    rewards = after.reward if rewards is None else rewards
    return losses.gae(
        rewards, values[:-1], values[1:], after.terminated, after.last, gamma=gamma, lam=lam
    )


def window_vtrace(
    window: Trajectory,
    values: Array,
    log_probs: Array,
    gamma: ArrayLike,
    lam: ArrayLike,
    **limits: ArrayLike,
) -> tuple[Array, Array]:
    """Returns V-trace advantages and targets. `log_probs` [T, B] are the current policy's."""
    after, acting = window.after, window.acting_log_probs
    log_ratios = log_probs - (log_probs if acting is None else acting)
    rows = after.reward, values[:-1], values[1:], log_ratios, after.terminated, after.last
    return losses.vtrace(*rows, gamma=gamma, lam=lam, axis=0, **limits)


def acted_on(rows: PyTree) -> Any:
    """Drops a rollout's final time step, which is used only for bootstrapping."""
    return jax.tree.map(lambda x: x[:-1], rows)


def window_means(means: Metrics, window: Trajectory, axis_name: str | None) -> Metrics:
    """Turns this device's means over valid transitions into means over all devices."""
    if axis_name is None or not means:
        return means
    return jax.lax.pmean(device_shares(means, window, axis_name), axis_name)


def device_shares(means: Metrics, window: Trajectory, axis_name: str | None) -> Metrics:
    """Scales this device's means over valid transitions so that they average to the global ones."""
    share = device_share(window.valid, axis_name)
    return {name: share * mean for name, mean in means.items()}


def minibatched(batch: PyTree, memory: PyTree) -> tuple[PyTree, int]:
    """Prepares a [T, B] batch for `fit`, and returns it with the axis to split into minibatches.

    A recurrent network needs whole sequences, so its batch is split by environment. Otherwise both
    axes are flattened into one.
    """
    if jax.tree.leaves(memory):
        return batch, 1
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch), 0


def check_minibatches(agent: Any, spec: Spec, devices: int, memory: PyTree) -> None:
    """Raises unless the samples, or with memory the environments, split evenly into minibatches."""
    envs, length = agent.num_envs // devices * (spec.agents or 1), agent.rollout_length
    each = " on each device" if devices > 1 else ""
    what = "environments" if spec.agents is None else "agents"
    if not jax.tree.leaves(memory):
        rows = f"rows{each} ({envs} {what} x {length} steps)"
        check_divides(envs * length, rows, agent.minibatches, "minibatches")
    else:
        whole = f"{what}{each}, which memory keeps whole,"
        check_divides(envs, whole, agent.minibatches, "minibatches")
