"""FeUdal Networks (Vezhnevets et al. 2017, arXiv:1703.01161).

In shapes, c is the horizon, r the dilation and d the size of a goal.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.feudal.networks import FeudalNetwork, Manager, Pairs, Percept, Plan, Worker, pool
from jaxrl.errors import BadInput
from jaxrl.learning.fit import device_share, fit
from jaxrl.learning.learner import Learner, annealed
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.learning.windows import acted_on, device_shares, window_gae
from jaxrl.losses.feudal import cosine, unit
from jaxrl.losses.masking import masked_mean
from jaxrl.networks.heads import policy_noise
from jaxrl.networks.memory import empty_memory
from jaxrl.networks.torsos import Torso, TorsoKind, check_torso
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class Decision(NamedTuple):
    """What `act` records at one time step."""

    pairs: Pairs
    goal: Array  # [d]; the goal that the worker was given
    explored: Array  # whether the goal was drawn at random


class Memory(NamedTuple):
    """The recurrent state of the manager and the worker.

    Time steps of earlier episodes stay in `past`, but `Pairs.seen` masks them out.
    """

    past: Decision  # [max(c, r)], oldest first
    worker: PyTree


class Rows(NamedTuple):
    """Consecutive time steps, in the form that the manager learns from."""

    obs: PyTree
    first: Array
    last: Array
    reward: Array  # for the action taken at each time step
    terminated: Array  # whether that action terminated the episode


class Kept(NamedTuple):
    """A rollout's last c time steps, whose goals can be evaluated only after the next rollout."""

    rows: Rows
    past: Pairs  # the manager's memory before them


class Feudal(ScalingLearner):
    """FeUdal Networks: a manager sets directions in a latent space, and a worker follows them."""

    learning_rate: float = inherited(Learner, "learning_rate", 1e-3)
    rollout_length: int = inherited(Learner, "rollout_length", 40)
    anneal_learning_rate: bool = static(
        True,
        "Lower the learning rate linearly over the run, down to final_rate_share of its initial "
        "value.",
    )
    final_rate_share: float = traced(
        0.2,
        "With annealing, the fraction of the learning rate that is left at the end.",
        low=0,
        high=1,
    )
    horizon: int = static(
        10, "The number of steps for which a goal holds (c in the paper).", low=1, high=100
    )
    dilation: int = static(
        10,
        "The number of states that the manager's dilated LSTM cycles through (r in the paper).",
        low=1,
        high=1000,
    )
    gamma: float = traced(0.95, "The worker's discount factor.", low=0, high=1)
    manager_gamma: float = traced(0.99, "The manager's discount factor.", low=0, high=1)
    gae_lambda: float = traced(
        0.8, "The worker's GAE lambda. 1 gives n-step returns.", low=0, high=1
    )
    intrinsic_weight: float = traced(
        0.05,
        "The weight of the worker's intrinsic reward for following goals (alpha in the paper).",
        low=0,
    )
    extrinsic_weight: float = traced(
        1.0, "The weight of the environment's reward in the worker's reward.", low=0
    )
    entropy_weight: float = traced(0.02, "The weight of the entropy bonus.", low=0)
    anneal_entropy: bool = static(True, "Lower the entropy bonus linearly to 0 over the run.")
    worker_value_weight: float = traced(0.5, "The weight of the worker's value loss.", low=0)
    manager_value_weight: float = traced(0.01, "The weight of the manager's value loss.", low=0)
    goal_exploration: float = traced(
        1e-3, "The probability of a random goal at each step.", low=0, high=1
    )
    goal_gradient: Literal["transition", "worker"] = static(
        "transition", "What trains the goals: the transition policy gradient, or the worker's loss."
    )
    absolute_goals: bool = static(
        False, "Make each goal point at a state instead of along a change of state."
    )
    torso: TorsoKind = static(
        "auto", "The encoder for image observations. With auto, it is chosen by the image size."
    )
    hidden_sizes: tuple[int, ...] = static(
        (64, 64),
        "The widths of the dense layers in the encoder that manager and worker share.",
        low=1,
    )
    normalize_percept: bool = static(
        True, "Standardise each output vector of the shared encoder to mean 0 and variance 1."
    )
    goal_size: int = static(
        32, "The width of the manager's states, LSTM and goals (d in the paper).", low=1
    )
    memory_size: int = static(32, "The width of the worker's LSTM.", low=1)
    embedding_size: int = static(16, "The width of the goal embedding (k in the paper).", low=1)
    worker_target: Literal["gae", "n-step"] = static(
        "gae", "The target of the worker's critic. With n-step, only the policy uses GAE."
    )

    def check(self, spec: Spec, devices: int = 1) -> None:
        check_torso(spec.obs, self.torso)
        if isinstance(spec.action, spaces.Box | spaces.Mixed):
            raise BadInput(
                f"feudal needs discrete actions, but these are {spec.action}. Use ppo or a2c."
            )
        if self.rollout_length <= self.horizon:
            raise BadInput(
                f"rollout_length is {self.rollout_length}, but must be above the horizon of "
                f"{self.horizon}, over which goals are judged. Raise it, or lower horizon."
            )

    def network(self, spec: Spec) -> FeudalNetwork:
        assert not isinstance(spec.action, spaces.Box | spaces.Mixed)
        torso = Torso(spec.obs, self.hidden_sizes, "relu", self.torso, self.precision)
        return FeudalNetwork(
            Percept(torso, self.normalize_percept),
            Manager(self.goal_size, self.horizon, self.dilation, self.precision),
            Worker(spec.action, self.memory_size, self.embedding_size, self.precision),
        )

    def initial_memory(self, spec: Spec) -> Memory:
        rows = max(self.horizon, self.dilation)
        vectors = jnp.zeros((rows, self.goal_size), jnp.float32)
        pairs = Pairs(vectors, vectors, jnp.zeros(rows, jnp.int32))
        past = Decision(pairs, vectors, jnp.zeros(rows, bool))
        return Memory(past, empty_memory("lstm", self.memory_size))

    def init(self, spec: Spec, key: Array) -> AgentState:
        memory, row = self.initial_memory(spec), TimeStep.start(spaces.zeros(spec.obs))
        params = self.network(spec).initial_params(
            key, lambda network: self.decide(network, memory, row, self.noise(spec, key), False)
        )
        idle = jnp.ones(self.horizon, bool)
        rewards = jnp.zeros(self.horizon, jnp.float32)
        rows = Rows(spaces.zeros(spec.obs, self.horizon), idle, idle, rewards, idle)
        kept = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.num_envs, *x.shape)), Kept(rows, memory.past.pairs)
        )
        model = self.new_model(spec, params, self.make_optimizer())
        return AgentState(spec, {"model": model}, kept)

    def noise(self, spec: Spec, key: Array) -> tuple[Array, Array, Array]:
        action_key, explore_key, goal_key = jax.random.split(key, 3)
        explores = jax.random.uniform(explore_key, (), jnp.float32) < self.goal_exploration
        random_goal = unit(jax.random.normal(goal_key, (self.goal_size,), jnp.float32))
        return policy_noise(spec.action, action_key), explores, random_goal

    def act(
        self, state: AgentState, memory: Memory, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, Memory, Decision]:
        params = state.shared["model"].params
        network = self.network(state.spec).bind({"params": params})
        row = timestep.replace(obs=self.inputs(params, timestep.obs))
        return self.decide(network, memory, row, noise, greedy)

    def decide(
        self, network: FeudalNetwork, memory: Memory, row: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, Memory, Decision]:
        """The manager sets a goal, and the worker acts on the mean of the last c goals."""
        gumbel, explores, random_goal = noise
        row, explored = jax.tree.map(lambda x: x[None], (row, explores & (not greedy)))
        percept = network.percept(row.obs)
        plan = network.manager(memory.past.pairs, percept, row.first)
        decision = Decision(plan.pairs, jnp.where(explored, random_goal, plan.goal), explored)
        past = _rows(_joined(memory.past, decision), slice(1, None))
        pooled = pool(past.goal, plan.pairs.seen, self.horizon)
        worker, policy, _ = network.worker(
            memory.worker, percept, pooled, row.first, row.action_mask
        )
        action = policy.mode() if greedy else policy.perturbed(gumbel)
        return action[0], Memory(past, worker), _rows(decision, 0)

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        trajectory = self.scaled(trajectory)
        entropy_weight = annealed(self.entropy_weight, progress, self.anneal_entropy)
        loss = functools.partial(self.loss, state, entropy_weight, axis_name)
        optimizer = self.make_optimizer(progress * (1 - self.final_rate_share))
        model, metrics = fit(
            loss, state.shared["model"], optimizer, trajectory, axis_name=axis_name
        )
        before, after, c = trajectory.before, trajectory.after, self.horizon
        rows = Rows(before.obs, before.first, before.last, after.reward, after.terminated)
        past = _swapped(trajectory.start_memory.past.pairs)
        pairs = _rows(_joined(past, trajectory.extras.pairs), slice(-c - len(past.seen), -c))
        kept = _swapped(Kept(_rows(rows, slice(-c, None)), pairs))
        return state.replace(shared={"model": model}, per_env=kept), metrics

    def loss(
        self,
        state: AgentState,
        entropy_weight: ArrayLike,
        axis_name: str | None,
        params: PyTree,
        trajectory: Trajectory,
    ) -> tuple[Array, Metrics]:
        """L = L_M + L_W + v_M L_VM + v_W L_VW - entropy_weight * H.

        The manager is unrolled over the c time steps kept from the previous rollout, followed by
        this rollout's T + 1. It learns from the first T of these. The worker learns from this
        rollout's own time steps.
        """
        network = self.network(state.spec).bind({"params": params})
        kept, c = _swapped(state.per_env), self.horizon
        steps, after = trajectory.steps, trajectory.after
        rows = _joined(
            kept.rows, Rows(steps.obs, steps.first, steps.last, after.reward, after.terminated)
        )
        # A resumed host environment starts a new episode without a `last` time step before it.
        rows = rows._replace(last=rows.last.at[c - 1].max(steps.first[0]))
        past = _rows(_swapped(trajectory.start_memory.past), slice(-c, None))
        decisions = _joined(past, trajectory.extras)

        percept = network.percept(self.inputs(params, rows.obs))
        plan = network.manager(kept.past, percept, rows.first)
        terms = self.manager_terms(rows, plan, decisions.explored, axis_name)
        terms |= self.worker_terms(network, trajectory, rows, percept, plan, decisions, axis_name)
        loss = (
            (terms["manager_loss"] if self.goal_gradient == "transition" else 0)
            + terms["worker_loss"]
            + self.manager_value_weight * terms["manager_value_loss"]
            + self.worker_value_weight * terms["worker_value_loss"]
            - entropy_weight * terms["entropy"]
        )
        return loss, terms

    def manager_terms(
        self, rows: Rows, plan: Plan, explored: Array, axis_name: str | None
    ) -> Metrics:
        """Computes the manager's losses and metrics.

        They turn the goals towards the changes of state that were followed by a high return.
        """
        origins, next_states, done = self.transitions(rows, plan)
        changes = losses.state_changes(origins, next_states, done, horizon=self.horizon)
        returns = losses.n_step_returns(
            rows.reward, plan.value[1:], rows.terminated, done, gamma=self.manager_gamma
        )
        goals, values, valid, changes, returns, explored = _rows(
            (plan.goal, plan.value, ~rows.last, changes, returns, explored),
            slice(len(done) - self.horizon),
        )
        chosen = valid & ~explored
        goal_loss = losses.transition_policy_loss(goals, changes, returns - values, mask=chosen)
        value_loss = losses.value_loss(values, returns, mask=valid)
        # The mean cosine over all pairings of a change with a goal is the product of their means.
        mean = jax.vmap(lambda x: masked_mean(x, chosen, axis_name), -1)
        return {
            "manager_loss": device_share(chosen, axis_name) * goal_loss,
            "manager_value_loss": device_share(valid, axis_name) * value_loss,
            "goal_cosine": masked_mean(cosine(changes, goals), chosen, axis_name),
            "shuffled_goal_cosine": mean(unit(changes)) @ mean(goals),
        }

    def worker_terms(
        self,
        network: FeudalNetwork,
        trajectory: Trajectory,
        rows: Rows,
        percept: Array,
        plan: Plan,
        decisions: Decision,
        axis_name: str | None,
    ) -> Metrics:
        """Computes the worker's actor-critic losses, on extrinsic plus intrinsic reward."""
        c, steps, after, mask = self.horizon, trajectory.steps, trajectory.after, trajectory.valid
        # Time steps that are used only for bootstrapping get the manager's own goal.
        acted = jnp.where(rows.last[:-1, :, None], plan.goal[:-1], decisions.goal)
        goals = stop_gradient(_joined(acted, plan.goal[-1:]))
        if self.goal_gradient == "worker":
            gradient = (plan.goal - stop_gradient(plan.goal))[:-1]
            goals = goals.at[:-1].add(jnp.where(decisions.explored[..., None], 0, gradient))
        pooled = pool(goals, plan.pairs.seen[c:], c)
        _, policy, values = network.worker(
            trajectory.start_memory.worker, percept[c:], pooled, steps.first, steps.action_mask
        )

        origins, next_states, done = self.transitions(rows, plan)
        intrinsic = losses.goal_rewards(
            origins, next_states, goals[:-1], rows.terminated, done, horizon=c
        )[c:]
        rewards = self.extrinsic_weight * after.reward + self.intrinsic_weight * intrinsic
        advantages, returns = window_gae(trajectory, values, self.gamma, self.gae_lambda, rewards)
        if self.worker_target == "n-step":
            returns = window_gae(trajectory, values, self.gamma, 1.0, rewards)[1]
        policy = acted_on(policy)
        log_probs = policy.log_prob(trajectory.action)
        means = {
            "worker_loss": losses.policy_gradient_loss(log_probs, advantages, mask=mask),
            "worker_value_loss": losses.value_loss(values[:-1], returns, mask=mask),
            "entropy": masked_mean(policy.entropy(), mask),
            "intrinsic_reward": masked_mean(intrinsic, mask),
        }
        return device_shares(means, trajectory, axis_name)

    def transitions(self, rows: Rows, plan: Plan) -> tuple[Array, Array, Array]:
        """Returns each step's origin and next latent state, and whether an episode ends there.

        The reset step from one episode to the next counts as an episode of its own.
        """
        origins = jnp.zeros_like(plan.state) if self.absolute_goals else plan.state
        return origins[:-1], plan.state[1:], rows.last[:-1] | rows.last[1:]


def _rows(tree: PyTree, index: int | slice) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _joined(earlier: PyTree, later: PyTree) -> Any:
    return jax.tree.map(lambda x, y: jnp.concatenate([x, y]), earlier, later)


def _swapped(tree: PyTree) -> Any:
    """Converts between [B, time], as the training loop stores data, and [time, B]."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
