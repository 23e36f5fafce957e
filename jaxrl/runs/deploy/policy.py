"""`Policy`: a trained agent as an object that takes raw observations and keeps its memory."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.agents.actor_critic import privileged_entries
from jaxrl.distributions import Categorical, Gaussian, Joint, MultiCategorical
from jaxrl.envs.foreign import MASK_KEY
from jaxrl.envs.suites.envpool import EnvpoolEnv
from jaxrl.envs.wrappers import layers
from jaxrl.errors import BadInput, warn
from jaxrl.learning import raw
from jaxrl.networks.towers import without
from jaxrl.runs.config.naming import AgentSource
from jaxrl.runs.deploy.actor import Actor, for_student, other_inputs, trained, wrapped
from jaxrl.runs.deploy.episodes import played, write_dataset
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.loading import trained_runs
from jaxrl.training import keys
from jaxrl.training.evaluation import MAX_LENGTH, check_playable
from jaxrl.types import Agent, Env, PyTree, Spec, TrainState


class Policy:
    """A trained agent to call from your own code.

    Its methods take one observation or a batch, as the environment gives them, and return NumPy
    arrays to match. The policy scales observations, stacks frames and repeats actions as in
    training, and keeps one memory for each observation of a batch.

    Args:
        agent: The agent that was trained.
        state: Its state, from `jaxrl.train` or `jaxrl.load`.
        env: The environment as it was trained on. `rollout` needs it, and so does an agent that
            was trained with `frame_stack` or `action_repeat`.
        seed: Decides the actions that are sampled, and the episodes of `rollout`.
    """

    def __init__(
        self, agent: Agent, state: TrainState, env: Env | None = None, *, seed: int = 0
    ) -> None:
        if not isinstance(agent, Agent) or not isinstance(state, TrainState):
            raise BadInput("Policy takes an agent and its state. For a folder, use Policy.load.")
        if np.ndim(state.updates):
            raise BadInput(
                "This state holds several runs. Select one with "
                "jax.tree.map(lambda x: x[0], state)."
            )
        if env is not None:
            check_playable(agent, state.agent, env, 1)
        self.agent, self.state, self.env = agent, jax.device_put(state.with_per_env(None)), env
        self._spec, self._others = state.agent.spec, other_inputs(agent, state)
        self._hidden = privileged_entries(agent, self._spec)
        self._team = () if self._spec.agents is None else (self._spec.agents,)
        bare = env and layers(env)[-1]
        self._envpool = bare if isinstance(bare, EnvpoolEnv) else None
        actor = self._actor(True)
        self._obs, self._memory_size = actor.obs, actor.memory
        self._key, self._calls = jax.random.key(seed), 0
        self._seeds = np.random.default_rng(seed)
        self._act = jax.jit(self._batched_act, static_argnums=0)
        self._assess = jax.jit(self._batched_assess)
        self.reset()

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        run: int = 0,
        best: bool = False,
        env: Any = None,
        agent: AgentSource | None = None,
        seed: int = 0,
    ) -> "Policy":
        """The policy in a run folder. The arguments are those of `jaxrl.load`."""
        paths = Folder(folder)
        [(found, state)] = trained_runs(paths, paths.read_config(agent, env), run, best, warn)
        return cls(found.agent, state, found.env, seed=seed)

    def reset(self) -> None:
        """Forgets everything, so that the next observation is the first of an episode."""
        self._memory: Array | None = None
        self._latest: _Inputs | None = None

    def predict(self, obs: Any, first: Any = False, *, greedy: bool = True, **others: Any) -> Any:
        """The action to take, in the environment's own nesting, types and bounds.

        Args:
            obs: One observation, or a batch. Privileged entries may be left out.
            first: Whether it starts an episode, which clears the memory. For a batch, it may
                have one flag for each observation.
            greedy: False samples the action, as in training.
            others: `action_mask` if the task has one and `obs` does not hold it. A team may also
                need `alive` and `labels`.
        """
        self._latest = given = self._inputs(obs, first, others)
        action, self._memory = self._act(bool(greedy), given.arrays, np.uint32(self._calls))
        self._calls = (self._calls + 1) % 2**32
        return given.like_obs(raw.raw_action(self._spec, np.array(action), np))

    def probabilities(self, obs: Any = None, first: Any = False, **others: Any) -> np.ndarray:
        """The probability of each discrete action, concatenated over a MultiDiscrete's parts.

        It takes the arguments of `predict`, but leaves the memory as it is. Without `obs`, it
        uses the observation that was last passed to `predict`.
        """
        policy = self.distribution(obs, first, **others)
        policy = policy.discrete if isinstance(policy, Joint) else policy
        if not isinstance(policy, Categorical | MultiCategorical):
            raise BadInput("These actions are not discrete. `distribution` describes them.")
        parts = policy.parts if isinstance(policy, MultiCategorical) else [policy]
        return np.concatenate([jax.nn.softmax(part.logits) for part in parts], -1)

    def distribution(self, obs: Any = None, first: Any = False, **others: Any) -> Any:
        """As `probabilities`, but it gives one of `jaxrl.distributions`, for any kind of action."""
        given = self._looked_at(obs, first, others)
        policy = given.like_obs(self._assess(given.arrays)[0])
        leading = given.like_obs(given.arrays["first"]).ndim + len(self._team)
        return _with_plain_bounds(policy, leading)

    def value(self, obs: Any = None, first: Any = False, **others: Any) -> np.ndarray:
        """As `probabilities`, but it gives the critic's estimate of the discounted return."""
        given = self._looked_at(obs, first, others)
        if given.lacking:
            raise BadInput(f"The critic needs the privileged entry {given.lacking[0]}. Add it.")
        if self._spec.state is not None and getattr(self.agent, "has_central_critic", False):
            raise BadInput("A central critic reads the team's global state, which a policy lacks.")
        if (value := self._assess(given.arrays)[1]) is None:
            raise BadInput("This agent has not trained a critic, so it has no value.")
        return given.like_obs(np.array(value))

    def rollout(
        self,
        episodes: int = 1,
        out: str | os.PathLike[str] | None = None,
        *,
        greedy: bool = True,
        seed: int | None = None,
        env: Env | None = None,
        max_length: int = MAX_LENGTH,
    ) -> dict[str, Any]:
        """Plays fresh episodes, and returns their steps one after another as NumPy arrays.

        Args:
            out: A .npz file to write them to, which `numpy.load` reads and `bc` learns from.
            seed: Decides the episodes. By default each call has new ones, by the policy's seed.
            env: Another environment than the policy's own.
            max_length: An episode that has not ended after this many steps is truncated.

        Returns:
            "obs", "action", "reward", "next_obs", "terminated", "truncated", "first" and the
            number of the "episode", with one row for each step, and "action_mask" and "alive" if
            the task has them. Observations are those after the environment's wrappers.
        """
        if (env := env or self.env) is None:
            raise BadInput("To play episodes, a policy needs an environment. Pass it as env=.")
        if out is not None and not os.fspath(out).lower().endswith(".npz"):
            raise BadInput(f"A dataset is a NumPy archive, so end {out} in .npz.")
        seed = int(self._seeds.integers(2**31)) if seed is None else seed
        rows = played(self.agent, self.state, env, seed, episodes, greedy, max_length)
        if out is not None:
            write_dataset(rows, out)
        return rows

    def as_teacher(self, spec: Spec) -> Actor:
        """What `DAgger` calls: the greedy policy, for the observations of a student's `spec`."""
        return for_student(trained(self.agent, self.state, True, self._hidden), self._spec, spec)

    def _actor(self, greedy: bool) -> Actor:
        actor = trained(self.agent, self.state, greedy, hidden=())
        applies = self._spec.stacks_or_repeats
        return wrapped(actor, self.env, "labels" in self._others) if applies else actor

    def _batched_act(self, greedy: bool, given: dict[str, Any], call: Array) -> tuple[Array, Array]:
        return self._step(greedy, given, call)[:2]

    def _batched_assess(self, given: dict[str, Any]) -> Any:
        memory, timestep = self._step(True, given, jnp.uint32(0))[2]
        return jax.vmap(self.agent.policy_and_value, (None, 0, 0))(
            self.state.agent, memory, timestep
        )

    def _step(self, greedy: bool, given: dict[str, Any], call: Array) -> tuple[Array, Array, Any]:
        key = jax.random.fold_in(keys.from_user(self._key), call)
        each = keys.per_env(key, keys.Use.ACT, jnp.arange(len(given["first"])))
        obs, memory, first, others = (given[x] for x in ("obs", "memory", "first", "others"))
        return jax.vmap(self._actor(greedy).act)(obs, memory, first, each, others)

    def _looked_at(self, obs: Any, first: Any, others: dict[str, Any]) -> "_Inputs":
        if obs is not None:
            return self._inputs(obs, first, others)
        if self._latest is None:
            raise BadInput("Give an observation, or call `predict` first.")
        return self._latest

    def _inputs(self, obs: Any, first: Any, others: dict[str, Any]) -> "_Inputs":
        if isinstance(obs, Mapping) and MASK_KEY in obs:
            others = {MASK_KEY: obs[MASK_KEY]} | others
        lacking = tuple(x for x in self._hidden if not (isinstance(obs, Mapping) and x in obs))
        obs, is_batch = self._observations(obs, without(self._obs, lacking))
        count = len(jax.tree.leaves(obs)[0])
        for name in lacking:
            obs[name] = spaces.zeros(self._obs[name], count, *self._team)
        if np.shape(first) not in ((), (count,)):
            raise BadInput(
                f"first has shape {np.shape(first)}, but there are {count} observations."
            )
        first, memory = np.broadcast_to(np.array(first, bool), count), self._memory
        if memory is None or len(memory) != count:
            if memory is not None and self._memory_size and not first.all():
                raise BadInput(
                    f"The policy remembers {len(memory)} episodes, but got {count} observations. "
                    "Call `reset` before the size of the batch changes."
                )
            first, memory = np.ones(count, bool), jnp.zeros((count, self._memory_size))
        arrays = {"obs": obs, "memory": memory, "first": first}
        return _Inputs(arrays | {"others": self._checked(others, count)}, is_batch, lacking)

    def _observations(self, obs: Any, like: PyTree) -> tuple[PyTree, bool]:
        """A checked batch, and whether it was given as one."""
        obs = raw.arranged(like, obs, "obs")
        leading = jax.tree.leaves(jax.tree.map(lambda s, x: x.ndim - len(s.shape), like, obs))
        if not (is_batch := min(leading) > len(self._team)):
            obs = jax.tree.map(lambda x: x[None], obs)
        if self._envpool is not None:
            obs = jax.tree.map(np.asarray, self._envpool.laid_out(obs))
        starts = self._spec.constants.get("starts", [0] * len(jax.tree.leaves(self._obs)))
        start_of = dict(zip(raw.named("obs", self._obs), starts, strict=True))
        arrays, rows = raw.named("obs", obs), (len(jax.tree.leaves(obs)[0]), *self._team)
        for name, space in raw.named("obs", like).items():
            if (x := arrays[name]).shape != (*rows, *space.shape):
                raise BadInput(
                    f"{name} has shape {x.shape[not is_batch :]}, but must have "
                    f"{(*self._team, *space.shape)}, or one axis more for a batch."
                )
            flat = x.reshape(np.prod(rows), *space.shape)
            arrays[name] = raw.checked_rows(space, flat, name, start_of[name]).reshape(x.shape)
        return jax.tree.unflatten(jax.tree.structure(like), arrays.values()), is_batch

    def _checked(self, others: dict[str, Any], count: int) -> dict[str, Any]:
        others = {name: x for name, x in others.items() if x is not None}
        if unused := others.keys() - self._others.keys():
            raise BadInput(f"This task has no {min(unused)}. Leave it out.")
        if lacking := self._others.keys() - others.keys():
            raise BadInput(f"This task needs {min(lacking)}=. Pass it beside the observation.")
        if MASK_KEY in others and not self._team:
            others[MASK_KEY] = _joined_mask(others[MASK_KEY], count)

        def checked(like: Any, x: np.ndarray) -> np.ndarray:
            if x.size != count * like.size:
                raise BadInput(f"Each observation needs {self._others}, but got {x.shape}.")
            return x.reshape(count, *like.shape).astype(like.dtype)

        return jax.tree.map(checked, self._others, raw.arranged(self._others, others, "others"))


class _Inputs:
    """One call's arguments as a batch."""

    def __init__(self, arrays: dict[str, Any], is_batch: bool, lacking: tuple[str, ...]) -> None:
        self.arrays, self.is_batch, self.lacking = arrays, is_batch, lacking

    def like_obs(self, results: PyTree) -> Any:
        return results if self.is_batch else jax.tree.map(lambda x: x[0], results)


def _joined_mask(mask: Any, count: int) -> Any:
    """A mask that has one array for each part of the action, with the parts side by side."""
    if not isinstance(mask, Mapping | tuple) or not np.ndim(jax.tree.leaves(mask)[0]):
        return mask
    return np.concatenate([np.reshape(x, (count, -1)) for x in jax.tree.leaves(mask)], 1)


def _with_plain_bounds(policy: Any, leading: int) -> Any:
    """`vmap` has repeated a Gaussian's bounds and switches over the rows."""
    if isinstance(policy, Joint):
        return policy._replace(continuous=_with_plain_bounds(policy.continuous, leading))
    if not isinstance(policy, Gaussian):
        return policy
    low, high, squash, stretch = (np.asarray(x)[(0,) * leading] for x in policy[2:])
    return Gaussian(policy.mean, policy.log_std, low, high, bool(squash), bool(stretch))
