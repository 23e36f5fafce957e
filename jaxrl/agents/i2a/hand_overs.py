"""What each of I2A's stages takes over from the one before."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.learning.scaling import SCALES
from jaxrl.types import AgentState, PyTree


def take_baseline(previous: AgentState, fresh: AgentState) -> AgentState:
    return fresh.replace(shared=fresh.shared | {"baseline": previous.shared})


def take_model(previous: AgentState, fresh: AgentState) -> AgentState:
    """Copies the environment model from `previous` into a fresh state.

    `previous` is the final state of the model stage, or of an earlier run, which may have used
    another mode of the environment.
    """
    if "environment_model" not in previous.shared:
        raise BadInput("That run has no environment model. Name a run of i2a without copy_model.")
    given, own = (state.shared["environment_model"] for state in (previous, fresh))
    if jax.tree.map(jnp.shape, given) != jax.tree.map(jnp.shape, own):
        raise BadInput(
            "That run's environment model has another size. Keep its maze, model_channels, "
            "model_blocks, model_wide_kernel, model_head_size, model_history and "
            "model_pools_events."
        )
    return fresh.replace(shared=fresh.shared | {"environment_model": given})


def take_model_and_weights(previous: AgentState, fresh: AgentState) -> AgentState:
    """Copies the model and the baseline's parameters, so the agent first acts as the baseline.

    A reused run has no baseline, so only its model is copied.
    """
    state = take_model(previous, fresh)
    if "baseline" not in previous.shared:
        return state
    agent = state.shared["agent"]
    params = _grafted(previous.shared["baseline"]["model"].params, agent["model"].params)
    agent = agent | {"model": agent["model"]._replace(params=params)}
    return state.replace(shared=state.shared | {"agent": agent})


def _grafted(baseline: PyTree, own: PyTree) -> PyTree:
    """Puts the baseline's parameters in the agent's tree. Those that read the rollouts are zero."""
    dense = dict(baseline["policy"]["torso"])
    trunk = {name: dense.pop(name) for name in ("Conv_0", "Conv_1")}
    torso = {"module": own["policy"]["torso"]["module"] | dense | {"Trunk_0": trunk}}

    def lengthened(given: Array, wanted: Array) -> Array:
        return jnp.pad(given, [(0, n - m) for m, n in zip(given.shape, wanted.shape, strict=True)])

    policy = baseline["policy"] | {"torso": torso}
    weights = {"policy": policy, "value": baseline["value"]}
    grafted = jax.tree.map(lengthened, weights, {name: own[name] for name in weights})
    if SCALES in own:  # the values are scaled by the baseline's reward statistics
        grafted[SCALES] = own[SCALES]._replace(rewards=baseline[SCALES].rewards)
    return grafted
