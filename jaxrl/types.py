"""The two protocols, `Env` and `Agent`, and the records that pass between them and the loop.

In shapes, T is time, B the environments, and A the agent axis, which is absent for one agent.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl.errors import BadInput
from jaxrl.settings import Settings
from jaxrl.spaces import Space

__all__ = [
    "Agent",
    "AgentState",
    "Env",
    "Persistent",
    "Spec",
    "Stage",
    "TimeStep",
    "TrainState",
    "Trajectory",
]

PyTree = Any
Metrics = dict[str, Array]
CARRY = 2**30  # where a `Counter` carries over
PRIVILEGED = "privileged"  # the constant of a spec that names the entries for a critic alone


def avoiding_names(metrics: Metrics, *taken: str) -> Metrics:
    """An agent's metrics, with "agent_" before each name that is about to get another meaning."""
    return {f"agent_{name}" if name in taken else name: x for name, x in metrics.items()}


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent may know about an environment before it acts."""

    obs: PyTree  # of spaces, for one agent
    action: Space  # for one agent
    action_mask: bool = False  # time steps carry one
    agents: int | None = None  # the size of the agent axis
    horizon: int | None = None  # episodes are padded to this length, and so start together
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)  # plain values and tuples
    state: Space | None = None  # a team's global state, which rows carry as the label "state"
    # Whether a wrapper stacks frames or repeats actions, which an export must not leave out.
    stacks_or_repeats: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.obs), self.action, self.agents, self.horizon))


class TimeStep(struct.PyTreeNode):
    """One row: an observation, and the reward and flags that came with it.

    An episode's final observation is an ordinary row marked `last`. The action taken on it is
    ignored, and the next row is the `first` of a new episode.

    `stats` are scalars that are reported per episode. "reward", if present, is summed into the
    return in place of `reward`; "game_over", if present, closes an episode's statistics in place
    of `last`; any other, such as "success", is read from the row that closes them. In a team,
    "agent_rewards" [A], if present, is summed into each agent's own return in place of `reward`.
    """

    obs: PyTree  # [*A, ...]
    first: Array  # []
    last: Array  # []
    reward: Array  # [*A]
    terminated: Array  # [*A]; false at a time limit, where the value is bootstrapped
    alive: Array | None = None  # [A]
    action_mask: Array | None = None  # [*A, actions]; true where an action is allowed
    stats: dict[str, Array] = struct.field(default_factory=dict)
    labels: dict[str, Array] = struct.field(default_factory=dict)  # kept for `learn`

    @staticmethod
    def start(obs: PyTree, *, agents: int | None = None, **others: Any) -> "TimeStep":
        """The first row of an episode. It must hold the same stats and labels as later rows."""
        shape = () if agents is None else (agents,)
        first, last = jnp.array(True), jnp.array(False)
        reward, terminated = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool)
        return TimeStep(obs, first, last, reward, terminated, **others)

    @staticmethod
    def after(
        obs: PyTree,
        reward: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        **others: Any,
    ) -> "TimeStep":
        """The row that follows an action. One agent's `terminated` ends the episode for all."""
        reward = jnp.asarray(reward, jnp.float32)
        terminated = jnp.broadcast_to(jnp.asarray(terminated, bool), reward.shape)
        last = terminated.any() | jnp.asarray(truncated, bool)
        return TimeStep(obs, jnp.array(False), last, reward, terminated, **others)

    @property
    def score(self) -> Array:
        """This row's part of the reported return: the raw reward, averaged over agents."""
        if "reward" in self.stats:
            return self.stats["reward"]
        return self.reward.mean(-1) if self.reward.ndim > self.last.ndim else self.reward

    @property
    def game_over(self) -> Array:
        """Whether this row closes an episode's statistics."""
        return self.stats.get("game_over", self.last)


class WithLogProb(NamedTuple):
    """The extras of an agent that acts with a lag. The window keeps the two apart."""

    extras: PyTree
    log_prob: Array


class Trajectory(struct.PyTreeNode):
    """A window of T transitions. Its last row is the first row of the next window."""

    steps: TimeStep  # [T + 1, B]
    action: Array  # [T, B]
    extras: PyTree  # [T, B]; whatever `act` recorded
    start_memory: PyTree  # [B]; before acting on the first row
    end_memory: PyTree  # [B]; before acting on the last row
    ended: Array  # [T, B]; the transition completed an episode
    episodes: dict[str, Array]  # [T, B]; that episode's return, length and stats, where `ended`
    acting_log_probs: Array | None = None  # [T, B]; of the actions, if older weights took them
    log_probs: Array | None = None  # [T, B]; of the actions by the present weights, in A2C's loss

    @property
    def valid(self) -> Array:
        """[T, B]: the real transitions. The step from a `last` row is only a reset."""
        return ~self.steps.last[:-1]

    @property
    def samples(self) -> Array:
        """[T, B]: the extras of A2C and PPO, which are the actions before clipping or squashing."""
        return self.extras

    @property
    def before(self) -> TimeStep:
        """[T, B]: the rows that were acted on."""
        return jax.tree.map(lambda x: x[:-1], self.steps)

    @property
    def after(self) -> TimeStep:
        """[T, B]: the true successors of those rows, with the reward for each action."""
        return jax.tree.map(lambda x: x[1:], self.steps)


class AgentState(struct.PyTreeNode):
    """All that an agent learns or keeps between updates."""

    spec: Spec = struct.field(pytree_node=False)
    shared: PyTree  # equal on all devices: weights, optimisers, running statistics
    per_env: PyTree = None  # [B]: replay and kept rows; sharded, and not available to `act`


class Counter(NamedTuple):
    """A count that outgrows int32, as high * CARRY + low. Read it with `int`."""

    high: Array
    low: Array

    def add(self, amount: ArrayLike) -> "Counter":
        carried, low = jnp.divmod(self.low + amount, CARRY)
        return Counter(self.high + carried, low)

    def as_float(self) -> Array:
        return self.high * float(CARRY) + self.low

    def __int__(self) -> int:
        return int(self.high) * CARRY + int(self.low)


class Actors(struct.PyTreeNode):
    """The B environments in play, and what acting on them carries from step to step."""

    env_state: PyTree  # [B]
    timestep: TimeStep  # [B]; the row to act on next
    memory: PyTree  # [B]
    episode: dict[str, Array]  # [B]; the return and length so far


class TrainState(struct.PyTreeNode):
    """Everything that a run needs in order to go on."""

    agent: AgentState
    actors: Actors
    key: Array  # the data of a threefry key; each update folds its number into it
    updates: Array
    env_steps: Counter  # valid transitions
    acting: PyTree = None  # with a lag, `agent.shared` as it was an update ago

    def with_per_env(self, per_env: PyTree) -> "TrainState":
        """With None, the state without its replay."""
        return self.replace(agent=self.agent.replace(per_env=per_env))


class Persistent(struct.PyTreeNode):
    """Marks a part of an environment's state that survives resets.

    It starts equal in all environments, is averaged over them after each iteration, and is
    handed to evaluation.
    """

    value: PyTree  # of floats


class Env(Settings):
    """One environment, as pure functions. The loop batches it and resets it.

    `progress` runs from 0 to 1 over training, for curricula. Evaluation passes 1.
    """

    @property
    def on_host(self) -> bool:
        """A host environment is batched already and resets itself: see `jaxrl.envs.host`."""
        return False

    @property
    def eval_episodes(self) -> int:
        """How many episodes an evaluation plays by default."""
        return 128

    @property
    def spec(self) -> Spec:
        raise NotImplementedError

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        """Returns the state and the row that start an episode."""
        raise NotImplementedError

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        """Returns the state and the row after `action`, without resetting."""
        raise NotImplementedError

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        """Draws a state as [height, width, 3] uint8, on the host. `extras` come from `act`."""
        raise BadInput(f"{type(self).__name__} has no `render` method, so it has no video.")

    def describe(self, state: PyTree) -> str | None:
        """What an episode that ended in this state arrived at, as a line for the run's report.

        It runs on the host. Return None for every state or for none.
        """
        return None


class Agent(Settings):
    """An algorithm and its settings, among them `learning_rate`, `num_envs`, `rollout_length`."""

    @property
    def multi_agent(self) -> bool:
        """Whether it needs time steps with an agent axis."""
        return False

    @property
    def plays_teams(self) -> bool:
        """Whether it can take them."""
        return self.multi_agent

    @property
    def acts_with_lag(self) -> bool:
        """Whether the state of one update ago plays each window. `act` then gives `WithLogProb`."""
        return False

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        """(T, B): the steps and the environments of one iteration."""
        settings: Any = self
        return settings.rollout_length, settings.num_envs

    def check(self, spec: Spec, devices: int = 1) -> None:
        """Raises `BadInput` if the settings suit neither each other nor the environment."""

    def init(self, spec: Spec, key: Array) -> AgentState:
        raise NotImplementedError

    def initial_memory(self, spec: Spec) -> PyTree:
        """One environment's memory, all zeros. `act` must clear it on a `first` row."""
        return ()

    def noise(self, spec: Spec, key: Array) -> PyTree:
        """The randomness of one `act`; by default the key itself.

        The loop calls this for a whole window at once, which is faster than sampling in each step.
        """
        return key

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Acts in one environment; the loop vmaps it. Returns action, memory and extras."""
        raise NotImplementedError

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        """For `jaxrl.Policy`: the distribution that `act` draws from, and the value if it has one.

        The value is in the units of the environment's rewards.
        """
        raise BadInput(
            f"{type(self).__name__} gives only actions. For their probabilities and the value, an "
            "agent needs the method `policy_and_value`."
        )

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """Learns from this device's environments. `key` is the same on all devices.

        The metrics are scalars. The divergence guard watches those named `*loss`, `*grad_norm`.
        """
        raise NotImplementedError

    def stages(self, steps: int) -> "list[Stage]":
        """The stages of a run of `steps`. The last one trains this agent itself."""
        return [Stage("train", self, steps)]


class Stage(NamedTuple):
    """One part of a run, compiled once."""

    name: str
    agent: Agent
    steps: int
    # Maps the previous stage's final state and this stage's fresh one to the state to start from.
    hand_over: Callable[[AgentState, AgentState], AgentState] | None = None
