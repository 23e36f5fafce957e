"""IC3Net (Singh, Jain and Sukhbaatar 2019, arXiv:1812.09755). CommNet, IC and IRIC are settings."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses, spaces
from jaxrl.agents.ic3net.networks import (
    STATE_ARRAYS,
    CellKind,
    Encoder,
    Outputs,
    Rows,
    TeamCell,
    TeamNetwork,
)
from jaxrl.errors import BadInput
from jaxrl.learning.fit import fit
from jaxrl.learning.learner import Learner, annealed
from jaxrl.learning.scaling import ScalingLearner, updates_scales
from jaxrl.losses.masking import masked_mean, standardized
from jaxrl.networks.heads import policy_noise
from jaxrl.networks.memory import clear
from jaxrl.settings import inherited, static, traced
from jaxrl.types import AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory

_WINDOW = 32


class Memory(NamedTuple):
    state: tuple[Array, ...]  # each [A, H]
    gate: Array  # [A]; chosen on the previous step, and in force on this one


class IC3Net(ScalingLearner):
    """Agents that learn when to talk: IC3Net, and as presets CommNet, IC and IRIC."""

    learning_rate: float = inherited(Learner, "learning_rate", 3e-3)
    num_envs: int = inherited(Learner, "num_envs", 32)
    rollout_length: int | None = static(  # type: ignore[assignment]
        None,
        "The number of steps between updates. With none, it is one episode, or 32 if episodes "
        "have no fixed horizon.",
        low=1,
    )
    gamma: float = traced(1.0, "The discount factor.", low=0, high=1)
    mean_ratio: float = traced(
        0.0, "The share of the team's mean return in each agent's return.", low=0, high=1
    )
    value_weight: float = traced(
        0.01, "The weight of the critic's squared error in the loss.", low=0
    )
    entropy_weight: float = traced(0.0, "The weight of the entropy bonus.", low=0)
    gate_entropy: bool = static(
        True, "Include the entropy of the communication gate in the entropy bonus."
    )
    anneal_entropy: bool = static(False, "Lower the entropy bonus linearly to 0 over the run.")
    standardize_advantages: bool = static(
        True, "Standardise the advantages of each rollout to mean 0 and variance 1."
    )
    alive_mask: Literal["after", "before"] = static(
        "before",
        "Whether an agent must be alive after an action, or before it, for the action to be "
        "trained on.",
    )
    hidden_size: int = static(
        64, "The width of the encoding, the recurrent state and the messages.", low=1
    )
    init_scale: float = traced(
        1.0, "A factor on the initial parameters of all layers except the output heads.", above=0
    )
    memory: CellKind = static("lstm", "The recurrent cell. With none, the network is feed-forward.")
    detach_gap: int | None = static(
        10, "Truncate backpropagation through time at intervals of this many steps.", low=1
    )
    reset_slots: bool = static(True, "Clear the memory of a slot when a new agent takes it over.")
    communicate: bool = static(True, "Let the agents exchange messages.")
    gate: Literal["learned", "open", "none"] = static(
        "learned",
        "Which agents talk: those that choose to (learned), all from the second step on (open), "
        "or all at every step (none).",
    )
    initial_talk_rate: float = traced(
        0.5, "The initial probability that a learned gate opens.", above=0, below=1
    )
    comm_passes: int = static(1, "The number of rounds of messages in each step.", low=1, high=100)
    share_weights: bool = static(False, "Use the same parameters in every round of messages.")
    comm_mode: Literal["avg", "sum"] = static(
        "avg", "Whether an agent averages or sums the messages that it receives."
    )
    comm_init: Literal["uniform", "zeros"] = static(
        "uniform", "The initialisation of the matrix that transforms messages."
    )
    comm_mask_zero: bool = static(
        False, "Keep the communication layers and the gate, but set every message to zero."
    )
    action_scale: float = traced(
        1.0, "For Box actions, a factor on each sample before it is clipped.", above=0
    )

    @property
    def multi_agent(self) -> bool:
        return True

    @property
    def gated(self) -> bool:
        return self.communicate and self.gate == "learned"

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        length = _WINDOW if spec.horizon is None else spec.horizon + 1
        return self.rollout_length or length, self.num_envs

    def check(self, spec: Spec, devices: int = 1) -> None:
        action = spec.action
        if isinstance(action, spaces.Mixed):
            raise BadInput("ic3net needs actions that are all discrete or all a Box. Use ppo.")
        if isinstance(action, spaces.Box) and not np.isfinite([action.low, action.high]).all():
            raise BadInput(f"ic3net maps actions onto their bounds. Give {action} finite ones.")

    def network(self, spec: Spec) -> TeamNetwork:
        cell = TeamCell(
            self.memory,
            self.communicate,
            self.comm_passes,
            self.share_weights,
            average=self.comm_mode == "avg",
            zero_init=self.comm_init == "zeros",
            dtype=self.precision,
        )
        encoder = Encoder(spec.obs, self.hidden_size, self.precision)
        return TeamNetwork(encoder, cell, spec.action, self.gated, self.precision)

    def init(self, spec: Spec, key: Array) -> AgentState:
        state, everyone = self.initial_memory(spec).state, jnp.ones((1, _agents(spec)), bool)
        obs = spaces.zeros(spec.obs, *everyone.shape)
        rows = Rows(obs, jnp.ones(1, bool), everyone, everyone, None, None, None)
        params = dict(self.network(spec).init(key, state, rows)["params"])
        for name in ("encoder", "cell"):
            params[name] = jax.tree.map(lambda x: self.init_scale * x, params[name])
        if self.gated:
            rate = self.initial_talk_rate
            params["gate"]["logits"]["bias"] += jnp.log(2 * jnp.array([1 - rate, rate]))
        return AgentState(spec, {"model": self.new_model(spec, params, self.make_optimizer())})

    def initial_memory(self, spec: Spec) -> Memory:
        zeros = jnp.zeros((_agents(spec), self.hidden_size), jnp.float32)
        return Memory((zeros,) * STATE_ARRAYS[self.memory], jnp.zeros(_agents(spec), bool))

    def unroll(
        self, spec: Spec, params: PyTree, state: PyTree, steps: TimeStep, talking: Array
    ) -> tuple[PyTree, Outputs]:
        """Returns the recurrent state after [T, ...] time steps, and the heads' outputs.

        If episodes are padded to a horizon, the sequence must begin at the start of an episode.
        """
        alive, forget, detach = _alive(steps), None, None
        if self.reset_slots:
            forget = _completed(steps)
        if self.detach_gap is not None and (rows_given := len(steps.first)) > 1:
            time = jnp.arange(rows_given) % ((spec.horizon or rows_given) + 1)
            detach = time % self.detach_gap == 0
        obs = self.inputs(params, steps.obs)
        rows = Rows(obs, steps.first, alive, talking, forget, detach, steps.action_mask)
        result: Any = self.network(spec).apply({"params": params}, state, rows)
        return result[0], result[1]._replace(values=self.outputs(params, result[1].values))

    def noise(self, spec: Spec, key: Array) -> tuple[Array, Array]:
        keys = jax.random.split(key, _agents(spec) + 1)
        actions = jax.vmap(functools.partial(policy_noise, spec.action))(keys[1:])
        return actions, jax.random.gumbel(keys[0], (_agents(spec), 2), jnp.float32)

    def act(
        self, state: AgentState, memory: Memory, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, Memory, dict[str, Array]]:
        """Records the "sample", the "gate" chosen for the next step, and who is "talking" now."""
        spec, params = state.spec, state.shared["model"].params
        talking = self.talking(memory.gate, timestep)
        row, gates = jax.tree.map(lambda x: x[None], (timestep, talking))
        carried, outputs = self.unroll(spec, params, memory.state, row, gates)
        sample = (outputs.policy.mode() if greedy else outputs.policy.perturbed(noise[0]))[0]
        gate = kept = jnp.ones_like(talking)
        if outputs.gate is not None:
            gate = (outputs.gate.mode() if greedy else outputs.gate.perturbed(noise[1]))[0] == 1
            kept = gate & (_alive(timestep) | (not self.reset_slots))
        extras = {"sample": sample, "gate": gate, "talking": talking}
        return self.action(spec.action, sample), Memory(carried, kept), extras

    def talking(self, gate: Array, timestep: TimeStep) -> Array:
        """[A]: which agents send and receive now, given the gates chosen at the previous step."""
        if not self.communicate or self.comm_mask_zero:
            return jnp.zeros_like(gate)
        if self.gate == "none":
            return _alive(timestep)
        if self.gated and self.reset_slots:
            gate = clear(gate, _completed(timestep))
        return _alive(timestep) & clear(gate, timestep.first)

    def action(self, space: spaces.Space, sample: Array) -> Array:
        """Converts a sample to an action. For a Box, [-1, 1] is rescaled to the bounds."""
        if not isinstance(space, spaces.Box):
            return sample
        unit = jnp.clip(self.action_scale * sample, -1, 1).reshape(-1, *space.shape)
        return space.low + (space.high - space.low) * (unit + 1) / 2

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        entropy_weight = annealed(self.entropy_weight, progress, self.anneal_entropy)
        loss = functools.partial(self.loss, state.spec, entropy_weight, axis_name)
        optimizer = self.make_optimizer(progress)
        model, metrics = fit(
            loss,
            state.shared["model"],
            optimizer,
            self.scaled(trajectory),
            axis_name=axis_name,
            valid=lambda window: window.valid,
        )
        figures = _team_figures(state.spec, trajectory, axis_name)
        return state.replace(shared={"model": model}), metrics | figures

    def loss(
        self,
        spec: Spec,
        entropy_weight: ArrayLike,
        axis_name: str | None,
        params: PyTree,
        trajectory: Trajectory,
    ) -> tuple[Array, Metrics]:
        """L = sum(-A log pi + value_weight (V - R)^2 - entropy_weight H) / environment steps.

        The sum runs over steps and living agents, and pi covers the action and a learned gate.
        """
        before, after, extras = trajectory.before, trajectory.after, trajectory.extras
        start = trajectory.start_memory.state
        policy, gate, values = self.unroll(spec, params, start, before, extras["talking"])[1]
        log_probs, entropies = policy.log_prob(extras["sample"]), policy.entropy()
        if gate is not None:
            log_probs += gate.log_prob(extras["gate"])
            entropies += gate.entropy() if self.gate_entropy else 0

        returns = losses.mixed_returns(
            after.reward,
            jnp.broadcast_to(after.last[..., None], after.reward.shape),
            gamma=self.gamma,
            mean_ratio=self.mean_ratio,
            completed=after.labels.get("completed"),
        )
        if spec.horizon is None:
            returns += self._beyond(spec, params, trajectory, values)
        mask = trajectory.valid[..., None] & _alive(after if self.alive_mask == "after" else before)
        advantages = returns - jax.lax.stop_gradient(values)
        if self.standardize_advantages:
            advantages = standardized(advantages, mask, axis_name)

        # The losses are means over agents and steps. This factor makes them sums over agents.
        scale = masked_mean(mask.sum(-1), trajectory.valid)
        policy_loss = scale * losses.policy_gradient_loss(log_probs, advantages, mask=mask)
        value_loss = scale * 2 * losses.value_loss(values, returns, mask=mask)
        entropy = scale * masked_mean(entropies, mask)
        loss = policy_loss + self.value_weight * value_loss - entropy_weight * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _beyond(self, spec: Spec, params: PyTree, trajectory: Trajectory, values: Array) -> Array:
        """[T, B, A]: the discounted value of what follows a time limit or the rollout's end."""
        after, memory = trajectory.after, trajectory.end_memory
        final = jax.tree.map(lambda x: x[-1:], after)
        talking = self.talking(memory.gate[None], final)
        final_values = self.unroll(spec, params, memory.state, final, talking)[1].values
        next_values = jax.lax.stop_gradient(jnp.concatenate([values[1:], final_values]))
        cut = after.last.at[-1].set(True)[..., None]
        goes_on = cut & _alive(after) & ~after.terminated & ~_completed(after)
        rest = jnp.where(goes_on, self.gamma * next_values, 0)
        return losses.discounted_returns(rest, cut | _completed(after), gamma=self.gamma)


def _team_figures(spec: Spec, trajectory: Trajectory, axis_name: str | None) -> Metrics:
    """Returns each slot's return per episode, and how often it talks while it is alive.

    Enemies are reported separately.
    """
    valid = trajectory.valid[..., None]
    living = valid & _alive(trajectory.before)
    rows = trajectory.after.reward * valid, trajectory.extras["talking"] & living, living
    totals = *(x.sum((0, 1), jnp.float32) for x in rows), trajectory.ended.sum()
    if axis_name is not None:
        totals = jax.lax.psum(totals, axis_name)
    rewards, talks, steps, episodes = totals
    team = _agents(spec) - spec.constants.get("enemies", 0)
    groups = {"": slice(team)} | {f"agent_{i}_": slice(i, i + 1) for i in range(team)}
    if team < _agents(spec):
        groups["enemy_"] = slice(team, None)
    figures = {}
    for name, slots in groups.items():
        figures[f"{name}talk_rate"] = talks[slots].sum() / steps[slots].sum()
        if name:
            figures[f"{name}return"] = rewards[slots].mean() / episodes
    return figures


def _agents(spec: Spec) -> int:
    assert spec.agents is not None
    return spec.agents


def _alive(steps: TimeStep) -> Array:
    return jnp.ones_like(steps.terminated) if steps.alive is None else steps.alive


def _completed(steps: TimeStep) -> Array:
    return steps.labels.get("completed", jnp.zeros_like(steps.terminated))
