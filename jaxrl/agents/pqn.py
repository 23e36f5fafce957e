"""The parallelised Q-network (Gallici et al. 2024, arXiv:2407.04811)."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.agents.ppo import PPO
from jaxrl.distributions import Categorical
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner, OptimizerName
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.learning.statistics import Scales
from jaxrl.learning.windows import check_minibatches, minibatched
from jaxrl.networks import state as module_state
from jaxrl.networks.layers import Dense
from jaxrl.networks.memory import MemoryKind
from jaxrl.networks.own import as_torso
from jaxrl.networks.torsos import Torso, TorsoKind, check_torso
from jaxrl.networks.towers import Tower, initial_memory, make_core
from jaxrl.settings import inherited, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class Batch(NamedTuple):
    """The training data of one update: [T, B] for a recurrent network, and otherwise flattened."""

    obs: PyTree
    first: Array
    action: Array
    targets: Array
    valid: Array
    memory: PyTree  # [1, B]


class PQN(ScalingLearner):
    """Q(lambda) on many environments, with LayerNorm and no replay buffer or target network."""

    learning_rate: float = inherited(Learner, "learning_rate", 1e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int = inherited(Learner, "rollout_length", 32)
    anneal_learning_rate: bool = inherited(Learner, "anneal_learning_rate", True)
    max_grad_norm: float | None = inherited(Learner, "max_grad_norm", 10.0)
    optimizer: OptimizerName = inherited(Learner, "optimizer", "radam")

    gamma: float = inherited(ActorCritic, "gamma")
    q_lambda: float = traced(
        0.9, "The lambda of the Q(lambda) targets. 0 gives one-step targets.", low=0, high=1
    )
    exploration: float = traced(
        0.01, "The final probability of a random action (epsilon).", low=0, high=1
    )
    exploration_span: float = traced(
        0.2,
        "The fraction of the run over which epsilon falls from 1 to its final value.",
        above=0,
        high=1,
    )
    epochs: int = inherited(PPO, "epochs", 2)
    minibatches: int = inherited(PPO, "minibatches", 8)

    torso: TorsoKind = inherited(ActorCritic, "torso")
    hidden_sizes: tuple[int, ...] = inherited(ActorCritic, "hidden_sizes")
    memory: MemoryKind = inherited(ActorCritic, "memory")
    memory_size: int = inherited(ActorCritic, "memory_size")
    module: Any = inherited(ActorCritic, "module")
    core: Any = inherited(ActorCritic, "core")

    def check(self, spec: Spec, devices: int = 1) -> None:
        if not isinstance(spec.action, spaces.Discrete):
            raise BadInput(f"pqn needs Discrete actions, but they are {spec.action}. Use ppo.")
        check_torso(spec.obs, self.torso)
        check_minibatches(self, spec, devices, self.initial_memory(spec))

    def network(self, spec: Spec) -> Tower:
        assert isinstance(spec.action, spaces.Discrete)
        return Tower(*self._trunk(spec), Dense(spec.action.n, 1.0, self.precision))

    def initial_memory(self, spec: Spec) -> PyTree:
        return initial_memory(*self._trunk(spec), spec.obs)

    def _trunk(self, spec: Spec) -> tuple[nn.Module, nn.Module | None]:
        core = make_core(self.memory, self.memory_size, self.precision, self.core)
        if self.module is not None:
            return as_torso(spec.obs, self.module), core
        sizes, dtype = self.hidden_sizes, self.precision
        return Torso(spec.obs, sizes, "relu", self.torso, dtype, layer_norm=True), core

    def init(self, spec: Spec, key: Array) -> AgentState:
        row = self.initial_memory(spec), spaces.zeros(spec.obs, 1), jnp.ones(1, bool)
        params = module_state.init(self.network(spec), key, *row)
        model = self.new_model(spec, params, self.make_optimizer())
        return AgentState(spec, {"model": model, "exploration": jnp.float32(1)})

    def unroll(
        self, spec: Spec, params: PyTree, memory: PyTree, obs: PyTree, first: Array
    ) -> tuple[PyTree, Array]:
        """Returns the memory after [T, ...] time steps, and all Q-values at each time step."""
        obs = self.inputs(params, obs)
        memory, _, values = module_state.apply(self.network(spec), params, memory, obs, first)
        return memory, self.outputs(params, values.astype(jnp.float32))

    def noise(self, spec: Spec, key: Array) -> Array:
        """Draws one number that decides whether to explore, and a random score for each action."""
        assert isinstance(spec.action, spaces.Discrete)
        return jax.random.uniform(key, (1 + spec.action.n,))

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Array, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        row = jax.tree.map(lambda x: x[None], (timestep.obs, timestep.first))
        memory, (values,) = self.unroll(state.spec, state.shared["model"].params, memory, *row)
        if not greedy:
            values = jnp.where(noise[0] < state.shared["exploration"], noise[1:], values)
        return Categorical(_allowed(values, timestep)).mode(), memory, ()

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Categorical, Array]:
        """The epsilon-greedy policy, and the value of the best allowed action."""
        row = jax.tree.map(lambda x: x[None], (timestep.obs, timestep.first))
        _, (values,) = self.unroll(state.spec, state.shared["model"].params, memory, *row)
        values, chance = _allowed(values, timestep), state.shared["exploration"]
        best, allowed = jax.nn.one_hot(values.argmax(), len(values)), values > -jnp.inf
        probabilities = (1 - chance) * best + chance * allowed / allowed.sum()
        return Categorical(jnp.log(probabilities)), values.max()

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
        model, before = state.shared["model"], trajectory.before
        memory = jax.tree.map(lambda x: x[None], trajectory.start_memory)
        targets = self.targets(state.spec, model.params, self.scaled(trajectory))
        batch = Batch(
            before.obs, before.first, trajectory.action, targets, trajectory.valid, memory
        )
        batch, axis = minibatched(batch, memory)
        model, metrics = fit(
            functools.partial(self.loss, state.spec),
            model,
            self.make_optimizer(progress),
            batch,
            key=key,
            epochs=self.epochs,
            minibatches=self.minibatches,
            axis=axis,
            axis_name=axis_name,
            valid=lambda minibatch: minibatch.valid,
        )
        left = jnp.maximum(1 - jnp.asarray(progress, jnp.float32) / self.exploration_span, 0)
        exploration = self.exploration + left * (1 - self.exploration)
        shared = {"model": model, "exploration": exploration}
        return state.replace(shared=shared), metrics | {"exploration": exploration}

    def targets(self, spec: Spec, params: PyTree, trajectory: Trajectory) -> Array:
        """Returns [T, B] lambda-returns that bootstrap from the best allowed action's Q-value.

        `params` are the parameters that collected the rollout.
        """
        steps, after = trajectory.steps, trajectory.after
        _, values = self.unroll(spec, params, trajectory.start_memory, steps.obs, steps.first)
        best = _allowed(values, steps).max(-1)[1:]
        best = jnp.where(best == -jnp.inf, 0, best)  # a final time step may allow no action
        return losses.lambda_returns(
            after.reward, best, after.terminated, after.last, gamma=self.gamma, lam=self.q_lambda
        )

    def loss(self, spec: Spec, params: PyTree, batch: Batch) -> tuple[Array, Metrics]:
        """L = mean((Q(s, a) - G)^2) / 2."""
        memory = jax.tree.map(lambda x: x[0], batch.memory)
        _, values = self.unroll(spec, params, memory, batch.obs, batch.first)
        taken = values.sum(-1, where=batch.action[..., None] == jnp.arange(values.shape[-1]))
        loss = losses.value_loss(taken, batch.targets, mask=batch.valid)
        return loss, {"q_value": losses.masked_mean(taken, batch.valid)}


def _allowed(values: Array, steps: TimeStep) -> Array:
    return values if steps.action_mask is None else jnp.where(steps.action_mask, values, -jnp.inf)
