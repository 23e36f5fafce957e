"""The collector for JAX environments, which are batched by `vmap` and compiled into the update.

These environments are pure functions whose state consists of ordinary arrays. The whole state is
therefore saved, and any part of a run can be repeated.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training import rollout
from jaxrl.training.keys import Use, pack, per_env, unpack
from jaxrl.training.rollout import Play, persistent, with_persistent
from jaxrl.tuning import resets, scans
from jaxrl.tuning.memory import size_in_bytes
from jaxrl.types import Actors, Agent, AgentState, Env, PyTree, Trajectory


class DeviceCollector:
    """Collects rollouts, and resets each environment on the step after its episode ends."""

    def __init__(self, env: Env) -> None:
        self.env = env

    def start(self, agent: Agent, key: Array) -> Actors:
        """Starts the first episodes of a run."""
        indices = jnp.arange(agent.batch_shape(self.env.spec)[1])
        return rollout.start(agent, self.env, self.reset, key, indices)

    def collect(
        self,
        agent: Agent,
        state: AgentState,
        actors: Actors,
        key: Array,
        progress: ArrayLike,
        device: ArrayLike = 0,
    ) -> tuple[Actors, Trajectory]:
        """Collects one rollout from the environments of the given device."""
        length, count = agent.batch_shape(self.env.spec)[0], len(actors.timestep.last)
        indices = device * count + jnp.arange(count)
        draws = rollout.draws(agent, self.env, key, indices, length)
        draws |= {"reset": per_env(key, Use.RESET, indices, length), "time": jnp.arange(length)}
        play, horizon = (actors.env_state, actors.timestep), rollout.padded_to(agent, self.env.spec)
        at_once = resets.group_size(_reset, (self.env, progress), draws["reset"][0])
        if not at_once and resets.are_early(size_in_bytes(play), length, count):
            draws["fresh"] = jax.vmap(lambda keys: self.reset(keys, progress))(draws["reset"])

        def step(carry: tuple[Play, PyTree], draw: dict[str, Any]) -> tuple[Any, Any]:
            play, memory = carry
            timestep = play[1]
            action, memory, extras = rollout.act(agent, state, memory, timestep, draw["act"], False)
            if at_once and horizon is None and not persistent(play):
                # Environments whose episodes have ended are replaced below.
                play = self._step_all(play, action, draw["step"], progress)
            else:
                play = self.step(play, action, draw["step"], progress)
            due = timestep.last
            if horizon is not None:  # padded episodes all reset together, at the horizon
                due = jnp.broadcast_to(draw["time"] % (horizon + 1) == horizon, due.shape)
            play = self._restart(play, due, draw, progress, at_once)
            return (play, memory), (timestep, action, extras)

        end, rows = scans.rollout(step, (play, actors.memory), draws, length, count, bool(at_once))
        return rollout.window(actors, *end, *rows)

    def reset(self, keys: Array, progress: ArrayLike) -> Play:
        return _reset((self.env, progress), keys)

    def step(self, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
        """Steps the environments.

        One whose episode has ended stays as it is, with a reward of 0.
        """
        state, timestep = play
        idle = state, timestep.replace(reward=jnp.zeros_like(timestep.reward))
        return resets.choose(timestep.last, idle, self._step_all(play, actions, keys, progress))

    def _step_all(self, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
        stepped = jax.vmap(self.env.step, (0, 0, 0, None))(unpack(play[0]), actions, keys, progress)
        return optax.tree.cast_like(pack(stepped), play)

    def _restart(
        self, play: Play, due: Array, draw: dict[str, Any], progress: ArrayLike, at_once: int | None
    ) -> Play:
        """Resets the environments that are `due`, and keeps their persistent state."""
        if at_once:
            renewed = resets.only_due(
                _reset, at_once, (self.env, progress), draw["reset"], due, play
            )
        else:
            fresh = draw.get("fresh") or self.reset(draw["reset"], progress)
            renewed = resets.choose(due, fresh, play)
        return with_persistent(renewed, persistent(play))


def _reset(setting: tuple[Env, ArrayLike], keys: Array) -> Play:
    env, progress = setting

    def reset_one(key: Array) -> Play:
        # Python scalars are weakly typed, which would make every scan over them trace twice.
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), pack(env.reset(key, progress))
        )

    return jax.vmap(reset_one)(keys)
