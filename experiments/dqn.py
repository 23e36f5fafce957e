"""DQN (Mnih et al. 2015) with n-step returns: an agent that lives outside the package.

jaxrl train experiments.dqn:DQN --env CartPole-v1 --steps 3e5 --seeds 3
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import BadInput, losses
from jaxrl.learning.fit import Model, fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.replay import Replay
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import Torso
from jaxrl.settings import inherited, static, traced
from jaxrl.spaces import Discrete
from jaxrl.types import AgentState, Spec, TimeStep, Trajectory


class DQN(Learner):
    """Deep Q-learning from a replay, with a target network."""

    learning_rate: float = inherited(Learner, "learning_rate", 1e-3)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)
    max_grad_norm: float | None = inherited(Learner, "max_grad_norm", 10.0)
    rollout_length: int = inherited(Learner, "rollout_length", 8)
    gamma: float = traced(0.99, "The discount.", low=0, high=1)
    n_step: int = static(3, "Rewards in a target before it bootstraps.", low=1)
    target_rate: float = traced(0.1, "The target network's step at each update.", above=0, high=1)
    exploration: float = traced(0.02, "The final chance of a random action.", low=0, high=1)
    exploration_span: float = traced(0.2, "The part of the run over which it falls.", above=0)
    replay_length: int = static(8192, "Rows kept for each environment.", low=2)
    samples: int = static(64, "Transitions replayed from each environment in an update.", low=1)
    minibatches: int = static(8, "Gradient steps that share those transitions.", low=1)
    hidden_sizes: tuple[int, ...] = static((64, 64), "The widths of the hidden layers.", low=1)

    def check(self, spec: Spec, devices: int = 1) -> None:
        if not isinstance(spec.action, Discrete):
            raise BadInput(f"DQN needs Discrete actions, but these are {spec.action}. Use ppo.")

    def network(self, spec: Spec) -> nn.Module:
        torso = Torso(spec.obs, self.hidden_sizes, "relu", dtype=self.precision)
        return nn.Sequential([torso, Dense(spec.action.n, gain=1.0)])

    def init(self, spec: Spec, key: Array) -> AgentState:
        obs = jax.tree.map(lambda space: jnp.zeros(space.shape, space.dtype), spec.obs)
        params = self.network(spec).init(key, obs)
        model = Model.create(params, self.make_optimizer())
        shared = {"model": model, "target": params, "exploration": jnp.float32(1)}
        return AgentState(spec, shared, Replay.create(spec, self.num_envs, self.replay_length))

    def noise(self, spec: Spec, key: Array) -> Array:
        """A coin that decides whether to explore, and a random score for each action."""
        return jax.random.uniform(key, (1 + spec.action.n,))

    def act(
        self, state: AgentState, memory: Any, timestep: TimeStep, noise: Array, greedy: bool
    ) -> tuple[Array, Any, Any]:
        scores = self.network(state.spec).apply(state.shared["model"].params, timestep.obs)
        if not greedy:
            scores = jnp.where(noise[0] < state.shared["exploration"], noise[1:], scores)
        return _allowed(scores, timestep).argmax(), memory, ()

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, dict[str, Array]]:
        network, target = self.network(state.spec), state.shared["target"]
        replay_key, fit_key = jax.random.split(key)
        replay = state.per_env.add(trajectory)
        windows = replay.sample(replay_key, self.samples, self.n_step, axis_name)

        # A `last` row that is not terminated, as at a time limit, is bootstrapped.
        after = windows.after
        next_values = _allowed(network.apply(target, after.obs), after).max(-1)
        returns = losses.n_step_returns(
            after.reward, next_values, after.terminated, after.last, gamma=self.gamma
        )
        rows = windows.before.obs, windows.action, returns, windows.valid
        batch = jax.tree.map(lambda x: x[0], rows)

        def loss(params: Any, minibatch: Any) -> tuple[Array, dict[str, Array]]:
            obs, action, returns, valid = minibatch
            values = jnp.take_along_axis(network.apply(params, obs), action[:, None], 1)[:, 0]
            return losses.value_loss(values, returns, mask=valid), {}

        model, metrics = fit(
            loss,
            state.shared["model"],
            self.make_optimizer(progress),
            batch,
            axis_name=axis_name,
            key=fit_key,
            minibatches=self.minibatches,
            valid=lambda minibatch: minibatch[-1],
        )
        target = optax.incremental_update(model.params, target, self.target_rate)
        exploration = jnp.maximum(1 - progress / self.exploration_span, self.exploration)
        shared = {"model": model, "target": target, "exploration": exploration}
        return state.replace(shared=shared, per_env=replay), metrics | {"exploration": exploration}


def _allowed(scores: Array, steps: TimeStep) -> Array:
    return scores if steps.action_mask is None else jnp.where(steps.action_mask, scores, -jnp.inf)
