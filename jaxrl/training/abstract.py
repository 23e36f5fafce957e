"""A stand-in for an environment outside JAX, used to trace shapes without starting a simulator."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.settings import opaque
from jaxrl.training.rollout import Play
from jaxrl.types import Env, PyTree, Spec, TimeStep


def abstract_env(env: Env) -> Env:
    """Returns a JAX environment with the same shapes as `env`."""
    return AbstractEnv(getattr(env, "blank_stats", {}), env.spec) if env.on_host else env


class AbstractEnv(Env):
    """A single JAX environment with the shapes and statistics of one that runs outside JAX."""

    stats: dict[str, Array]
    original_spec: Spec = opaque()

    @property
    def spec(self) -> Spec:
        return self.original_spec

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        spec: Any = self.spec
        team = () if spec.agents is None else (spec.agents,)
        return (), TimeStep.start(
            spaces.zeros(spec.obs, *team),
            agents=spec.agents,
            alive=jnp.ones(team, bool) if team else None,
            action_mask=jnp.ones((*team, spec.action.choices), bool) if spec.action_mask else None,
            stats=self.stats,
            labels={} if spec.state is None else {"state": spaces.zeros(spec.state)},
        )

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        return self.reset(key, progress)
