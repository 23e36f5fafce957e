"""The `Env` and `Agent` interfaces, and the data that they exchange with the training loop.

In shapes, T is the number of time steps, B the number of parallel environments, and A the number of
agents. A single-agent environment has no A axis, which is written [*A].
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
CARRY = 2**30  # the value at which a `Counter` carries from `low` into `high`
# The key in `Spec.constants` that lists the observation entries only the critic sees.
PRIVILEGED = "privileged"


def avoiding_names(metrics: Metrics, *taken: str) -> Metrics:
    """Prefixes "agent_" to each metric whose name is in `taken`, to avoid a clash."""
    return {f"agent_{name}" if name in taken else name: x for name, x in metrics.items()}


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent may know about an environment before it acts."""

    obs: PyTree  # a pytree of spaces that describes one agent's observation
    action: Space  # one agent's action space
    action_mask: bool = False  # whether time steps carry an action mask
    agents: int | None = None  # the size of the agent axis, or None for a single agent
    # If set, episodes are padded to this length, so they all start together.
    horizon: int | None = None
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)  # plain values and tuples
    state: Space | None = None  # a team's global state; time steps carry it as the label "state"
    # Whether a wrapper stacks frames or repeats actions, which an export must not leave out.
    stacks_or_repeats: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves(self.obs), self.action, self.agents, self.horizon))


class TimeStep(struct.PyTreeNode):
    """One time step: an observation, with the reward and flags that came with it.

    An episode's final observation is an ordinary time step with `last` set. The action taken on it
    is ignored, and the next time step starts a new episode and has `first` set.

    `stats` holds scalars that are reported for each episode. Most of them, such as "success", are
    read from the episode's final time step. Three optional names are special. "reward" is summed
    into the reported return instead of `reward`. "game_over" marks the end of an episode's
    statistics instead of `last`. In a team, "agent_rewards" [A] is summed into each agent's own
    return instead of `reward`.

    `labels` holds extra arrays for the agent's `learn`, which the policy does not see.
    """

    obs: PyTree  # [*A, ...]
    first: Array  # []
    last: Array  # []
    reward: Array  # [*A]
    terminated: Array  # [*A]; false at a time limit, where the value is bootstrapped
    alive: Array | None = None  # [A]
    action_mask: Array | None = None  # [*A, actions]; true where an action is allowed
    stats: dict[str, Array] = struct.field(default_factory=dict)
    labels: dict[str, Array] = struct.field(default_factory=dict)  # stored for `learn`

    @staticmethod
    def start(obs: PyTree, *, agents: int | None = None, **others: Any) -> "TimeStep":
        """Builds an episode's first time step.

        It must have the same entries in `stats` and `labels` as all later time steps.
        """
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
        """Builds the time step that follows an action.

        In a team, the episode ends for all agents as soon as one of them is `terminated`.
        """
        reward = jnp.asarray(reward, jnp.float32)
        terminated = jnp.broadcast_to(jnp.asarray(terminated, bool), reward.shape)
        last = terminated.any() | jnp.asarray(truncated, bool)
        return TimeStep(obs, jnp.array(False), last, reward, terminated, **others)

    @property
    def score(self) -> Array:
        """This time step's contribution to the reported return.

        It is the raw reward, averaged over the agents of a team.
        """
        if "reward" in self.stats:
            return self.stats["reward"]
        return self.reward.mean(-1) if self.reward.ndim > self.last.ndim else self.reward

    @property
    def game_over(self) -> Array:
        """Whether the episode's statistics end at this time step."""
        return self.stats.get("game_over", self.last)


class WithLogProb(NamedTuple):
    """The extras from `act`, together with the log-probability of the action.

    An agent returns this when it acts with the previous update's parameters (`acts_with_lag`). The
    `Trajectory` stores the two parts in separate fields.
    """

    extras: PyTree
    log_prob: Array


class Trajectory(struct.PyTreeNode):
    """A rollout of T transitions in each of B environments.

    It holds T + 1 time steps. The last one is also the first time step of the next rollout.
    """

    steps: TimeStep  # [T + 1, B]
    action: Array  # [T, B]
    extras: PyTree  # [T, B]; whatever `act` recorded
    start_memory: PyTree  # [B]; the recurrent state before acting on the first time step
    end_memory: PyTree  # [B]; the recurrent state before acting on the last time step
    ended: Array  # [T, B]; whether the transition completed an episode
    episodes: dict[str, Array]  # [T, B]; that episode's return, length and stats, where `ended`
    # [T, B]; the actions' log-probabilities when they were taken, if older parameters took them.
    acting_log_probs: Array | None = None
    # [T, B]; their log-probabilities under the current parameters, set inside A2C's loss.
    log_probs: Array | None = None

    @property
    def valid(self) -> Array:
        """[T, B]: the mask of real transitions. A step from a `last` time step only resets."""
        return ~self.steps.last[:-1]

    @property
    def samples(self) -> Array:
        """[T, B]: the actions before clipping or squashing, which A2C and PPO record as extras."""
        return self.extras

    @property
    def before(self) -> TimeStep:
        """[T, B]: the time steps on which the actions were taken."""
        return jax.tree.map(lambda x: x[:-1], self.steps)

    @property
    def after(self) -> TimeStep:
        """[T, B]: the time step that followed each action, with the reward for that action."""
        return jax.tree.map(lambda x: x[1:], self.steps)


class AgentState(struct.PyTreeNode):
    """Everything that an agent learns or keeps between updates."""

    spec: Spec = struct.field(pytree_node=False)
    shared: PyTree  # the same on all devices: parameters, optimiser states, running statistics
    # [B]; data for each environment, such as a replay buffer. It is sharded across devices, and is
    # not available to `act`.
    per_env: PyTree = None


class Counter(NamedTuple):
    """A count that can exceed int32, stored as high * CARRY + low. Read it with `int`."""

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
    """The B running environments, and the state that acting carries from step to step."""

    env_state: PyTree  # [B]
    timestep: TimeStep  # [B]; the time step to act on next
    memory: PyTree  # [B]
    episode: dict[str, Array]  # [B]; the return and length so far


class TrainState(struct.PyTreeNode):
    """Everything that is needed to continue training."""

    agent: AgentState
    actors: Actors
    key: Array  # the data of a threefry key; each update folds its number into it
    updates: Array
    env_steps: Counter  # the number of valid transitions so far
    acting: PyTree = None  # with `acts_with_lag`, `agent.shared` as it was one update ago

    def with_per_env(self, per_env: PyTree) -> "TrainState":
        """Returns a copy with `agent.per_env` replaced. Pass None to drop the replay buffer."""
        return self.replace(agent=self.agent.replace(per_env=per_env))


class Persistent(struct.PyTreeNode):
    """Marks a part of an environment's state that survives resets.

    The value starts equal in all environments and is averaged over them after each update.
    Evaluation uses the value from training.
    """

    value: PyTree  # of floats


class Env(Settings):
    """A single environment, written as pure functions. The training loop batches and resets it.

    `progress` rises from 0 to 1 over training, and can drive a curriculum. Evaluation passes 1.
    """

    @property
    def on_host(self) -> bool:
        """Whether the environment runs outside JAX, as those of Gymnasium and envpool do.

        Such a host environment is already batched and resets itself. See `jaxrl.envs.host`.
        """
        return False

    @property
    def eval_episodes(self) -> int:
        """The default number of episodes in an evaluation."""
        return 128

    @property
    def spec(self) -> Spec:
        raise NotImplementedError

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        """Returns the state and the first time step of a new episode."""
        raise NotImplementedError

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        """Returns the state and the time step after `action`. It does not reset the episode."""
        raise NotImplementedError

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        """Draws a state as a [height, width, 3] uint8 image.

        It runs outside compiled code. `extras` is what the agent's `act` recorded.
        """
        raise BadInput(f"{type(self).__name__} has no `render` method, so it has no video.")

    def describe(self, state: PyTree) -> str | None:
        """Returns one line for the run's report on the outcome of an episode that ended in `state`.

        It runs outside compiled code. Return None either for every state or for no state.
        """
        return None


class Agent(Settings):
    """The base class of algorithms.

    An agent's fields are its settings, such as `learning_rate`, `num_envs` and `rollout_length`.
    """

    @property
    def multi_agent(self) -> bool:
        """Whether the agent requires a multi-agent environment, with an agent axis."""
        return False

    @property
    def plays_teams(self) -> bool:
        """Whether the agent supports multi-agent environments."""
        return self.multi_agent

    @property
    def acts_with_lag(self) -> bool:
        """Whether each rollout is collected with the agent's state from one update earlier.

        If so, `act` must return its extras as a `WithLogProb`.
        """
        return False

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        """Returns (T, B): the rollout length and the number of environments in one update."""
        settings: Any = self
        return settings.rollout_length, settings.num_envs

    def check(self, spec: Spec, devices: int = 1) -> None:
        """Raises `BadInput` if the settings conflict with each other or with the environment."""

    def init(self, spec: Spec, key: Array) -> AgentState:
        raise NotImplementedError

    def initial_memory(self, spec: Spec) -> PyTree:
        """Returns the initial memory (recurrent state) for one environment, which is all zeros.

        `act` must clear the memory on a time step that has `first` set.
        """
        return ()

    def noise(self, spec: Spec, key: Array) -> PyTree:
        """Returns the random input for one call of `act`. By default it is the key itself.

        The training loop draws the noise for a whole rollout at once, which is faster than sampling
        at each step.
        """
        return key

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: PyTree, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Chooses an action in one environment. The training loop vmaps it over environments.

        It returns the action, the new memory, and any extras to record for `learn`.
        """
        raise NotImplementedError

    def policy_and_value(
        self, state: AgentState, memory: PyTree, timestep: TimeStep
    ) -> tuple[Any, Array | None]:
        """Returns the distribution that `act` samples from, and the value estimate or None.

        `jaxrl.Policy` calls this. The value is in the units of the environment's rewards.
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
        """Performs one update on the rollout from this device's environments.

        It returns the new state and a dict of scalar metrics. `key` is the same on all devices. The
        check for divergence watches the metrics whose names end in `loss` or `grad_norm`.
        """
        raise NotImplementedError

    def stages(self, steps: int) -> "list[Stage]":
        """Returns a run's stages. The last trains this agent itself, for `steps` steps."""
        return [Stage("train", self, steps)]


class Stage(NamedTuple):
    """One phase of a run, with its own agent and number of steps. Each is compiled once."""

    name: str
    agent: Agent
    steps: int
    # Builds this stage's starting state from the previous stage's final state and a fresh state.
    hand_over: Callable[[AgentState, AgentState], AgentState] | None = None
