"""Shared code for the adapters of JAX suites, which builds jaxrl's time steps and spec."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.envs.foreign import RENAMED_STATS
from jaxrl.envs.wrappers import TimeLimit
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.types import Env, PyTree, Spec, TimeStep


class Row(NamedTuple):
    """The result of a reset or a step. For a team, all fields but `last` and `stats` are [A]."""

    obs: PyTree
    reward: Any = 0.0
    terminated: Any = False
    last: Any = False  # the episode has ended, by termination or by truncation
    mask: Any = None
    stats: Mapping[str, Any] = {}  # they are read after a step, and ignored after a reset
    alive: Any = None
    state: Any = None  # the global state, which has no agent axis
    labels: Mapping[str, Any] = {}


class Game:
    """One environment of a suite. It never resets itself, and it receives legacy uint32 keys."""

    action: spaces.Space
    agents: int | None = None
    constants: Mapping[str, Any] = {}

    def start(self, key: Array) -> tuple[PyTree, Row]:
        raise NotImplementedError

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        raise NotImplementedError

    def observation_spaces(self, obs: PyTree) -> PyTree:
        """Infers the spaces from an observation's shapes, since declared ones are often wrong."""
        return boxes(obs)

    def draw(self, state: PyTree) -> np.ndarray:
        raise NotImplementedError


class GameEnv(Env):
    game: Game = opaque()
    # Jitted, so that a physics step, which takes seconds to trace, is traced once.
    start: Callable[..., tuple[PyTree, Row]] = opaque()
    advance: Callable[..., tuple[PyTree, Row]] = opaque()
    described: Spec = opaque()
    figures: tuple[str, ...] = opaque()

    @property
    def spec(self) -> Spec:
        return self.described

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        state, row = self.start(jax.random.key_data(key))
        shown = self._shown(row._replace(stats=dict.fromkeys(self.figures, 0)))
        return state, TimeStep.start(agents=self.spec.agents, **shown)

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        state, row = self.advance(state, action, jax.random.key_data(key))
        after = TimeStep.after(reward=row.reward, terminated=row.terminated, **self._shown(row))
        return state, after.replace(last=jnp.asarray(row.last, bool))

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return np.array(self.game.draw(jax.tree.map(jnp.asarray, state)), np.uint8)[..., :3]

    def _shown(self, row: Row) -> dict[str, Any]:
        return {
            "obs": jax.tree.map(lambda space, x: x.astype(space.dtype), self.spec.obs, row.obs),
            "action_mask": row.mask,
            "alive": row.alive,
            "stats": {name: jnp.asarray(x, jnp.float32) for name, x in row.stats.items()},
            "labels": {**row.labels} | ({} if row.state is None else {"state": row.state}),
        }


def playable(game: Game, limit: int | None = None) -> Env:
    """Turns a game into a jaxrl environment, whose episodes are truncated after `limit` steps."""

    def start(key: Array) -> tuple[PyTree, Row]:
        state, row = game.start(key)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state), row

    team, key = () if game.agents is None else (game.agents,), np.zeros(2, np.uint32)
    jitted = jax.jit(start), jax.jit(game.advance)
    action = jax.ShapeDtypeStruct((*team, *game.action.shape), game.action.dtype)
    row = jitted[1].eval_shape(jitted[0].eval_shape(key)[0], action, key)[1]
    obs, masked = game.observation_spaces(row.obs), row.mask is not None
    spec = Spec(obs, game.action, masked, game.agents, None, dict(game.constants), boxes(row.state))
    env = GameEnv(game, *jitted, spec, tuple(row.stats))
    return env if limit is None else TimeLimit(env, limit)


def boxes(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda x: spaces.Box(x.shape, x.dtype), arrays)


def scalars(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the scalar entries, and renames those whose names the training loop reserves."""
    single = {k: x for k, x in figures.items() if getattr(x, "shape", None) == ()}
    return {RENAMED_STATS.get(name, name): x for name, x in single.items()}


def without_wrappers(env: Any, inner: str, unwanted: tuple[type, ...]) -> tuple[Any, list[Any]]:
    """Removes the wrappers that reset or batch an environment, since the training loop does that.

    It returns the environment and the removed wrappers. `inner` is the attribute in which a wrapper
    keeps what it wraps. The given objects are not modified.
    """
    if inner not in vars(env):
        return env, []
    inside, removed = without_wrappers(vars(env)[inner], inner, unwanted)
    if isinstance(env, unwanted):
        return inside, [env, *removed]
    return with_attributes(env, **{inner: inside}) if removed else env, removed


def with_attributes(thing: Any, **changes: Any) -> Any:
    """Makes a shallow copy. `copy.copy` recurses for ever on wrappers that forward attributes."""
    other = object.__new__(type(thing))
    vars(other).update(vars(thing), **changes)
    return other


def no_options(options: Mapping[str, Any]) -> None:
    if options:
        raise BadInput(
            f"An environment that is already made takes no {next(iter(options))}. "
            "Pass that option when you make it."
        )
