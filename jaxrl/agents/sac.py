"""The soft actor-critic, with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.actor_critic import (
    ActorCritic,
    check_privileged,
    is_bounded_box,
    privileged_entries,
)
from jaxrl.distributions import Gaussian
from jaxrl.errors import BadInput, check_divides
from jaxrl.learning.fit import Model, fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.replay import Replay, per_env_draws
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.learning.statistics import Scales
from jaxrl.networks import state as module_state
from jaxrl.networks.heads import PolicyHead, ValueHead, policy_noise
from jaxrl.networks.own import as_torso
from jaxrl.networks.torsos import Torso, TorsoKind, check_torso
from jaxrl.networks.towers import without
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class Batch(NamedTuple):
    """The transitions of one gradient step."""

    obs: PyTree
    action: Array  # flattened, and rescaled to [-1, 1]
    targets: Array
    noise: Array  # for sampling the action in the actor's loss
    valid: Array


class _OwnCritic(nn.Module):
    """A critic that encodes the observation with a custom module, and then adds the action."""

    encoder: nn.Module
    dense_layers: Callable[[PyTree], nn.Module]  # builds them from the spaces of their inputs
    precision: str

    @nn.compact
    def __call__(self, inputs: tuple[PyTree, Array]) -> Array:
        both = self.encoder(inputs[0]), inputs[1]
        layers = self.dense_layers(tuple(spaces.Box(x.shape[-1:]) for x in both))
        return ValueHead(self.precision)(layers(both))


class SAC(ScalingLearner):
    """Soft actor-critic: twin critics, a learned temperature and an on-device replay buffer."""

    learning_rate: float = inherited(Learner, "learning_rate", 1e-3)
    num_envs: int = inherited(Learner, "num_envs", 4)
    rollout_length: int = inherited(Learner, "rollout_length", 4)
    max_grad_norm: float | None = inherited(Learner, "max_grad_norm", None)
    epsilon: float = inherited(Learner, "epsilon", 1e-8)

    gamma: float = inherited(ActorCritic, "gamma", 0.99)
    gradient_steps: int | None = static(
        None,
        "The number of optimiser steps in each update. With none, there is one for each "
        "environment step.",
        low=1,
    )
    batch_size: int = static(
        256, "The number of transitions sampled for each optimiser step.", low=1
    )
    replay_size: int = static(
        1_000_000,
        "The capacity of the replay buffer, in steps over all environments.",
        low=2,
        below=2**31,
    )
    random_steps: int = static(
        1000, "The number of steps with random actions before learning starts.", low=0, below=2**31
    )
    target_rate: float = traced(
        0.005,
        "The Polyak coefficient (tau): how far the target critics move towards the critics at "
        "each step.",
        above=0,
        high=1,
    )
    initial_temperature: float = traced(
        0.01, "The initial temperature, which is the weight of the entropy.", above=0
    )
    target_entropy: float = traced(-1.0, "The target entropy for each action dimension.")

    torso: TorsoKind = inherited(ActorCritic, "torso")
    hidden_sizes: tuple[int, ...] = inherited(ActorCritic, "hidden_sizes", (128, 128))
    privileged: tuple[str, ...] = inherited(ActorCritic, "privileged")
    module: Any = inherited(ActorCritic, "module")
    critic_module: Any = inherited(ActorCritic, "critic_module")
    layer_norm: bool = static(
        True, "Apply LayerNorm to each hidden layer of the actor and the critics."
    )
    critics: int = static(2, "The number of critics.", low=1, high=20)
    n_step: int = static(3, "The number of rewards in the critics' n-step target.", low=1, high=100)

    @property
    def needs_raw_rows(self) -> bool:
        return True

    def check(self, spec: Spec, devices: int = 1) -> None:
        if not is_bounded_box(action := spec.action):
            raise BadInput(f"sac needs bounded Box actions, but they are {action}. Use ppo.")
        check_torso(spec.obs, self.torso)
        check_privileged(self, spec)
        check_divides(self.batch_size, "transitions of batch_size", self.num_envs, "environments")
        if self.replay_size < (needed := self.num_envs * (self.rollout_length + 1)):
            raise BadInput(f"replay_size is less than a batch. Make it at least {needed}.")

    def empty_replay(self, spec: Spec) -> Replay:
        return Replay.create(spec, self.num_envs, self.replay_size // self.num_envs)

    def actor(self, spec: Spec) -> nn.Module:
        """Builds the actor, which maps the non-privileged observation to a squashed Gaussian."""
        seen = without(spec.obs, privileged_entries(self, spec))
        torso = self._torso(seen) if self.module is None else as_torso(seen, self.module)
        return nn.Sequential([torso, PolicyHead(spec.action, "state", True, self.precision)])

    def critic(self, spec: Spec) -> nn.Module:
        """Builds a critic, which maps (observation, flat action in [-1, 1]) to a Q-value."""
        module = self.module if self.critic_module is None else self.critic_module
        if module is not None:
            return _OwnCritic(as_torso(spec.obs, module), self._torso, self.precision)
        inputs = spec.obs, _flat(spec.action)
        return nn.Sequential([self._torso(inputs), ValueHead(self.precision)])

    def _torso(self, inputs: PyTree) -> Torso:
        sizes, dtype = self.hidden_sizes, self.precision
        return Torso(inputs, sizes, "relu", self.torso, dtype, layer_norm=self.layer_norm)

    @property
    def critic_names(self) -> list[str]:
        return [f"critic_{number + 1}" for number in range(self.critics)]

    def policy(self, spec: Spec, params: PyTree, obs: PyTree) -> Gaussian:
        seen = without(self.inputs(params, obs), privileged_entries(self, spec))
        return module_state.apply(self.actor(spec), params["actor"], seen)

    def q_values(self, spec: Spec, params: PyTree, obs: PyTree, action: Array) -> list[Array]:
        """Returns each critic's Q-values for flat actions in [-1, 1]."""
        critic, inputs = self.critic(spec), (self.inputs(params, obs), action)
        values = [module_state.apply(critic, params[name], inputs) for name in self.critic_names]
        return [self.outputs(params, x.reshape(action.shape[:-1])) for x in values]

    def init(self, spec: Spec, key: Array) -> AgentState:
        actor_key, *keys = jax.random.split(key, 1 + self.critics)
        both = spaces.zeros((spec.obs, _flat(spec.action)), 1)
        critics = {
            name: module_state.init(self.critic(spec), key, both)
            for name, key in zip(self.critic_names, keys, strict=True)
        }
        seen = without(both[0], privileged_entries(self, spec))
        params = critics | {
            "actor": module_state.init(self.actor(spec), actor_key, seen),
            "log_temperature": jnp.log(jnp.float32(self.initial_temperature)),
        }
        model = self.new_model(spec, params, self.make_optimizer())
        shared = {"model": model, "target": critics, "random_steps": jnp.int32(self.random_steps)}
        return AgentState(spec, shared, self.empty_replay(spec))

    def noise(self, spec: Spec, key: Array) -> tuple[Array, Array]:
        """Draws the policy's noise, and a random action for the steps before learning starts."""
        keys = jax.random.split(key)
        return policy_noise(spec.action, keys[0]), spaces.sample(spec.action, keys[1])

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        policy = self.policy(state.spec, state.shared["model"].params, timestep.obs)
        if greedy:
            return policy.action(policy.mode()), memory, ()
        action = policy.action(policy.perturbed(noise[0]))
        return jnp.where(state.shared["random_steps"] > 0, noise[1], action), memory, ()

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Gaussian, Array]:
        """Returns the policy, and the lowest of the critics' Q-values for the greedy action."""
        spec, params = state.spec, state.shared["model"].params
        policy = self.policy(spec, params, timestep.obs)
        values = self.q_values(spec, params, timestep.obs, jnp.tanh(policy.mode()))
        return policy, jnp.stack(values).min(0)

    def unit(self, scales: Scales) -> ArrayLike:
        return scales.return_unit(self.gamma)

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        spec, replay = state.spec, state.per_env.add(trajectory)
        played = self.num_envs * self.rollout_length

        def step(carry: tuple[Model, PyTree], key: Array) -> tuple[Any, Metrics]:
            model, target = carry
            batch = self.batch(spec, model.params, target, replay, key, axis_name)
            model, metrics = fit(
                functools.partial(self.loss, spec),
                model,
                self.make_optimizer(progress),
                batch,
                key=jax.random.fold_in(key, 2),
                axis_name=axis_name,
                valid=lambda batch: batch.valid,
            )
            critics = {name: model.params[name] for name in self.critic_names}
            return (model, optax.incremental_update(critics, target, self.target_rate)), metrics

        start = state.shared["model"], state.shared["target"]
        keys = jax.random.split(key, self.gradient_steps or played)
        end, metrics = jax.lax.scan(step, start, keys)
        left = jnp.maximum(state.shared["random_steps"] - played, 0)
        model, target = optax.tree.where(left > 0, start, end)
        shared = {"model": model, "target": target, "random_steps": left}
        return state.replace(shared=shared, per_env=replay), jax.tree.map(jnp.mean, metrics)

    def batch(
        self,
        spec: Spec,
        params: PyTree,
        target: PyTree,
        replay: Replay,
        key: Array,
        axis_name: str | None,
    ) -> Batch:
        """Samples equally many transitions from each environment, and computes their targets."""
        keys, count = jax.random.split(key), self.batch_size // self.num_envs
        window = self.scaled(replay.transitions(keys[0], count, axis_name, self.n_step))
        rows = window.before.obs, window.action, window.valid
        obs, action, valid = jax.tree.map(lambda x: x[0], rows)
        after = jax.tree.map(lambda x: x[-1], window.steps)  # a shorter sequence repeats its end
        discounts = self.gamma ** jnp.arange(self.n_step)[:, None]
        shape = count, 2, *_flat(spec.action).shape
        noise = per_env_draws(jax.random.normal, keys[1], len(replay.head), shape, axis_name)
        noise, next_noise = jnp.unstack(jax.lax.collapse(noise, 0, 2), axis=1)
        policy = self.policy(spec, params, after.obs)
        sample = policy.perturbed(next_noise)
        targets = losses.soft_q_targets(
            (discounts * window.after.reward).sum(0, where=window.valid),
            _pessimistic(self.q_values(spec, target, after.obs, jnp.tanh(sample))),
            policy.log_prob(sample),
            after.terminated,
            gamma=self.gamma ** window.valid.sum(0),
            temperature=jnp.exp(params["log_temperature"]),
        )
        return Batch(obs, _centred(spec.action, action), targets, noise, valid)

    def loss(self, spec: Spec, params: PyTree, batch: Batch) -> tuple[Array, Metrics]:
        """Sums the losses of the critics, the actor and the temperature.

        Each of the three trains separate parameters.
        """
        mask, temperature = batch.valid, jnp.exp(params["log_temperature"])
        values = self.q_values(spec, params, batch.obs, batch.action)
        policy = self.policy(spec, params, batch.obs)
        sample = policy.perturbed(batch.noise)
        log_probs, frozen = policy.log_prob(sample), jax.lax.stop_gradient(params)
        worth = _pessimistic(self.q_values(spec, frozen, batch.obs, jnp.tanh(sample)))
        aim = self.target_entropy * sample.shape[-1]
        terms: Any = {
            "value_loss": sum(losses.value_loss(q, batch.targets, mask=mask) for q in values),
            "policy_loss": losses.soft_policy_loss(
                log_probs, worth, temperature=temperature, mask=mask
            ),
            "temperature_loss": losses.temperature_loss(
                params["log_temperature"], log_probs, target_entropy=aim, mask=mask
            ),
        }
        total: Any = sum(terms.values())
        return total, terms | {
            "temperature": temperature,
            "entropy": -losses.masked_mean(log_probs, mask),
            "q_value": losses.masked_mean(values[0], mask),
        }


def _pessimistic(values: list[Array]) -> Array:
    """Averages the minimum of two critics over all pairs, so that more critics add no bias."""
    pairs = [jnp.minimum(*pair) for pair in itertools.combinations(values, 2)] or values
    return functools.reduce(jnp.add, pairs) / len(pairs)


def _flat(action: spaces.Space) -> spaces.Box:
    return spaces.Box((math.prod(action.shape),))


def _centred(space: Any, action: Array) -> Array:
    """Maps [N, *shape] actions within the bounds to [N, size] actions in [-1, 1]."""
    half = np.where(space.high > space.low, (space.high - space.low) / 2, 1)
    return ((action - space.low) / half - 1).reshape(len(action), -1)
