"""Whole episodes as rows of NumPy arrays, and as a dataset on disk."""

import io
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.learning import raw
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.store.folder import write_whole
from jaxrl.settings import Setting
from jaxrl.training.evaluation import EPISODES, transitions
from jaxrl.training.stacking import select
from jaxrl.types import Agent, Env, TrainState

_LENGTH = Setting("max_length", int, metadata={"low": 1})


def played(
    agent: Agent, state: TrainState, env: Env, seed: int, episodes: int, greedy: bool, limit: int
) -> dict[str, Any]:
    """The rows that `Policy.rollout` describes. Rewards are the environment's own."""
    episodes, limit, key = EPISODES.parse(episodes), _LENGTH.parse(limit), jax.random.key(seed)
    with seeded(seed, 0):
        steps = list(transitions(agent, state, env, key, episodes, greedy, limit))
    joined = jax.tree.map(lambda *each: np.concatenate(each), *steps)
    episode, before, action, after = select(joined, np.argsort(joined[0], kind="stable"))
    spec = env.spec
    rewards = after.score if spec.agents is None else after.stats.get("agent_rewards", after.reward)
    rows = {
        "obs": raw.raw_observation(spec, before.obs),
        "action": raw.raw_action(spec, action, np),
        "reward": rewards,
        "next_obs": raw.raw_observation(spec, after.obs),
        "terminated": after.terminated,
        "truncated": (after.last & ~after.terminated.T).T,
        "first": before.first,
        "episode": episode,
        "action_mask": before.action_mask,
        "alive": before.alive,
    }
    return {name: x for name, x in rows.items() if x is not None}


def write_dataset(rows: dict[str, Any], out: str | os.PathLike[str]) -> None:
    """The entries of a nested observation or action go by names such as "obs.position"."""
    arrays = {key: x for name, tree in rows.items() for key, x in raw.named(name, tree).items()}
    np.savez_compressed(data := io.BytesIO(), **arrays)
    write_whole(Path(out).expanduser(), data.getvalue())
