"""envpool's tasks as jaxrl environments."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.envs import minigrid
from jaxrl.envs.foreign import (
    convert_action_space,
    convert_space,
    find_id,
    first_values,
    from_zero,
    plain_settings,
    split_mask,
    start_constants,
)
from jaxrl.envs.host import HostEnv, Outcome, Pool
from jaxrl.errors import BadInput
from jaxrl.settings import Setting, opaque, parse_values
from jaxrl.spaces import Box
from jaxrl.types import PyTree, Spec


class Family(NamedTuple):
    """Tasks that are treated alike. Presets refer to them as "envpool:NAME"."""

    name: str
    eval_episodes: int
    defaults: tuple[tuple[str, Any], ...] = ()  # where ours differ from envpool's
    channels_first: bool = False


_FAMILIES = {
    "atari": Family("Atari", 8, (("episodic_life", True), ("reward_clip", True)), True),
    "box2d": Family("Box2D", 32),
    "classic_control": Family("ClassicControl", 128),
    "minigrid": Family("MiniGrid", 128),
    "mujoco": Family("MuJoCo", 16),
    "procgen": Family("Procgen", 16, (), True),
    "toy_text": Family("ToyText", 128),
    "vizdoom": Family("ViZDoom", 8, (("use_combined_action", True),), True),
}
_OTHER = Family("Other", 16)

# jaxrl sets these itself, or they would break the layout of a batch.
_RESERVED = re.compile("num_envs|batch_size|max_num_players|.*seed|gym_reset.*|channel_first")
# Text that can choose a program to run or a place to write, which a config file must not do.
_LOCATION = re.compile("path|dir|file|args")
_POSITIVE = re.compile("max_episode_steps|stack_num|frame_skip|noop_max|img_.*")
_RENAMED = {"reward_clip": "clip_rewards"}  # every jaxrl environment has its own `reward_clip`
_INFO = ("reward", "terminated", "success", "is_success")


class EnvpoolPool(Pool):
    """Steps through envpool's XLA interface where that works, and otherwise by a callback."""

    def __init__(self, pool: Any) -> None:
        obs, info = pool.reset()
        super().__init__(Outcome.start(obs, _used(info), len(pool)))
        self.pool, self.xla_step = pool, None
        self.first_action = first_values(pool.action_space)
        arrays = [*pool.spec.state_array_spec.values(), *pool.spec.action_array_spec.values()]
        if all(np.dtype(array.dtype).itemsize <= 4 for array in arrays):
            with contextlib.suppress(RuntimeError):  # as on macOS and Windows
                self.handle, _, _, self.xla_step = pool.xla()

    def step(self, actions: np.ndarray) -> Outcome:
        obs, reward, terminated, truncated, info = self.pool.step(actions + self.first_action)
        return Outcome(obs, reward, terminated, truncated, _used(info))

    def traced_step(self, handle: Array, actions: Array) -> tuple[Array, Outcome]:
        if self.xla_step is None:
            return super().traced_step(handle, actions)
        dtype = list(self.pool.spec.action_array_spec.values())[-1].dtype
        handle, values = self.xla_step(handle, (actions + self.first_action).astype(dtype))
        return handle, Outcome(*values)._replace(info=_used(values[-1]))

    def close(self) -> None:
        self.pool = self.xla_step = None  # envpool's threads end with its last reference

    def render(self) -> np.ndarray:
        try:
            return self.pool.render()[0]
        except RuntimeError as error:
            raise BadInput(f"envpool cannot draw this task here: {error}") from None


class EnvpoolEnv(HostEnv):
    """A task of envpool."""

    task: str = opaque()
    family: Family = opaque()
    config: tuple[tuple[str, Any], ...] = opaque()
    first_obs: tuple[int, ...] = opaque()  # what each array of an observation counts from

    @property
    def eval_episodes(self) -> int:
        return self.family.eval_episodes

    def open(self, seeds: list[int]) -> Pool:
        # Being able to draw slows some tasks, and only a video, which has one environment, does.
        drawing = {"render_mode": "rgb_array"} if len(seeds) == 1 else {}
        arguments = {"num_envs": len(seeds), "seed": seeds, **drawing, **dict(self.config)}
        with _explained(self.task):
            return EnvpoolPool(_envpool().make_gymnasium(self.task, **arguments))

    def observe(self, outcome: Outcome) -> tuple[PyTree, dict[str, Array]]:
        obs, info = from_zero(outcome.obs, self.first_obs), outcome.info
        if self.family.channels_first:
            obs = jnp.moveaxis(obs, 1, -1)
        if self.family.name == "Atari":
            # A lost life ends an episode for learning, but the score runs on to the game's end.
            game_over = (info["terminated"] > 0) | outcome.truncated
            return obs, {"reward": info["reward"], "game_over": game_over}
        if self.family.name == "MiniGrid":
            success = jnp.float32(outcome.terminated & (outcome.reward > 0))
            return minigrid.encode(obs, self.spec.obs), {"success": success}
        success = info.get("success", info.get("is_success"))
        return obs, {} if success is None else {"success": jnp.float32(success)}


def make_envpool(name: str, options: dict[str, Any]) -> EnvpoolEnv:
    """A task by its id; without a version, the latest. `options` change its configuration."""
    envpool, task = _envpool(), _find(name)
    family = _family(task)
    config = dict(family.defaults)
    with _explained(task):
        known = _options(envpool.make_spec(task, **config).config._asdict())
        parsed = parse_values(known, options, "environment option")
        written = {ours: theirs for theirs, ours in _RENAMED.items()}
        config |= {written.get(key, key): value for key, value in parsed.items()}
        described = envpool.make_spec(task, **config)
        obs_space, action_space = described.observation_space, described.action_space
    if described.config.max_num_players > 1:
        raise BadInput(f"{task} has several players, but only envpool's one-player tasks work.")
    obs, mask = split_mask(jax.tree.map(_true_bounds, convert_space(obs_space)))
    constants = start_constants(obs_space, action_space)
    if family.channels_first:
        obs = Box((*obs.shape[1:], obs.shape[0]), obs.dtype, 0, 255)
    if family.name == "MiniGrid":
        obs, constants = minigrid.observation_spaces(task, obs), {"vocabulary": minigrid.VOCABULARY}
    action = _true_bounds(convert_action_space(action_space))
    spec = Spec(obs, action, mask is not None, constants=constants)
    first_obs = tuple(map(int, jax.tree.leaves(first_values(obs_space))))
    return EnvpoolEnv(spec, task, family, tuple(sorted(config.items())), first_obs)


def envpool_aliases(name: str) -> list[str]:
    """A task's full id and its family, as presets write them."""
    task = _find(name)
    return [f"envpool:{task}", f"envpool:{_family(task).name}"]


def _envpool() -> ModuleType:
    try:
        import envpool
    except ModuleNotFoundError as error:
        raise BadInput(
            f"envpool environments need the envpool extra ({error}). "
            "In the folder of jaxrl's source, run: pip install '.[envpool]'"
        ) from None
    return envpool


def _find(name: str) -> str:
    return find_id("envpool", name, _envpool().list_all_envs(), "envpool.list_all_envs()")


def _family(task: str) -> Family:
    module = _envpool().registration.registry.specs[task][0]
    return _FAMILIES.get(module.split(".")[1], _OTHER)


def _options(config: dict[str, Any]) -> dict[str, Setting]:
    known: dict[str, Setting] = {}
    for name, default in config.items():
        if not _RESERVED.fullmatch(name) and not (type(default) is str and _LOCATION.search(name)):
            low = 1 if _POSITIVE.fullmatch(name) else 0 if name == "num_threads" else -(2**31)
            bounds = {"low": low, "below": 2**31} if type(default) is int else {}
            known |= plain_settings({_RENAMED.get(name, name): default}, bounds)
    return known


@contextlib.contextmanager
def _explained(task: str) -> Iterator[None]:
    """envpool's own complaints are about the options or about missing system libraries."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own spaces' bounds
            yield
    except BadInput:
        raise
    except (ImportError, RuntimeError, ValueError) as error:
        raise BadInput(f"envpool cannot make {task}: {error}") from error


def _used(info: dict[str, Any]) -> dict[str, Any]:
    return {name: info[name] for name in _INFO if name in info}


def _true_bounds(space: Any) -> Any:
    """For no bounds, envpool gives the smallest and the largest positive float."""
    if isinstance(space, Box) and space.dtype.kind == "f":
        unbounded = (space.high >= np.finfo(np.float32).max) & (np.abs(space.low) < 1e-37)
        low, high = (np.where(unbounded, *x) for x in ((-np.inf, space.low), (np.inf, space.high)))
        return Box(space.shape, space.dtype, low, high)
    return space
