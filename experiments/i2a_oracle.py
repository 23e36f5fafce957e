"""I2A with the true simulator as its model, which shows what a perfect model would be worth."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents import I2A
from jaxrl.agents.i2a.networks import Outlook
from jaxrl.envs.tasks.minipacman import Game, MiniPacman
from jaxrl.types import AgentState, PyTree, TimeStep


class OpenPacman(MiniPacman):
    """Its labels give away the whole game."""

    def _observe(self, game: Game, events: Array, follows: Array) -> tuple[Array, PyTree]:
        obs, others = super()._observe(game, events, follows)
        return obs, others | {"labels": others["labels"] | game._asdict()}


class Oracle(I2A):
    """Plays each rollout in a copy of the game. The ghosts there draw their own luck."""

    def _look(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Array
    ) -> tuple[PyTree, Outlook]:
        spec, policy = state.spec, state.shared["rollout_policy"].params
        env, rollouts = MiniPacman(rows=spec.obs.shape[0], columns=spec.obs.shape[1]), len(noise[0])
        # The first imagined actions are forced, so their noise is free to seed the ghosts.
        key = jax.random.key(noise[0, 0, 0].view(jnp.uint32))
        game = Game(*(timestep.labels[name] for name in Game._fields))
        games: Any = jax.tree.map(lambda x: jnp.stack([x] * rollouts), game)
        actions, frames, rewards = jnp.arange(rollouts), [], []
        for depth, each in enumerate(jax.random.split(key, self.depth)):
            if frames:
                actions = self.imitation(spec, policy, frames[-1]).perturbed(noise[depth])
            games, rows = jax.vmap(env.step, (0, 0, None, None))(games, actions, each, 1.0)
            frames.append(rows.obs)
            rewards.append(self._rewards(spec, rows.labels["events"].astype(jnp.float32)))
        return memory, Outlook(timestep.obs, jnp.stack(frames), jnp.stack(rewards))
