"""The adapter for envpool."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.envs.actions import Actions, flat_mask
from jaxrl.envs.foreign import convert_space, from_zero, split_mask, start_constants
from jaxrl.envs.host import HostEnv, Outcome, Pool
from jaxrl.envs.options import find_id, plain_settings
from jaxrl.envs.privileged import for_the_critic
from jaxrl.envs.suites import minigrid
from jaxrl.envs.suites.crafter import crafter_score
from jaxrl.errors import BadInput
from jaxrl.settings import Setting, opaque, parse_values
from jaxrl.spaces import Box
from jaxrl.types import Spec


class Family(NamedTuple):
    """Tasks that are treated alike. Presets refer to them as "envpool:NAME"."""

    name: str
    eval_episodes: int
    defaults: tuple[tuple[str, Any], ...] = ()  # jaxrl's defaults, where they differ from envpool's
    channels_first: bool = False
    keeps_limit: bool = True  # the tasks obey max_episode_steps; otherwise the pool truncates
    success_lasts: bool = False  # success at any step counts, and not only at the last


_FAMILIES = {
    "atari": Family("Atari", 8, (("episodic_life", True), ("reward_clip", True)), True),
    "box2d": Family("Box2D", 32),
    "classic_control": Family("ClassicControl", 128),
    "craftax": Family("Other", 16, (("auto_reset", False),)),
    "minigrid": Family("MiniGrid", 128),
    "mujoco": Family("MuJoCo", 16),
    "mujoco.metaworld": Family("MuJoCo", 16, success_lasts=True),
    "procgen": Family("Procgen", 16, (), True, keeps_limit=False),
    "toy_text": Family("ToyText", 128, keeps_limit=False),
    "vizdoom": Family("ViZDoom", 8, (("use_combined_action", True),), True),
}
_OTHER = Family("Other", 16, keeps_limit=False)

# jaxrl sets these itself, or they would break the layout of a batch.
_RESERVED = re.compile("num_envs|batch_size|max_num_players|.*seed|gym_reset.*|channel_first")
# These string options can choose a program to run or a place to write, which a config file must not
# do.
_LOCATION = re.compile("path|dir|file|args")
_POSITIVE = re.compile("max_episode_steps|stack_num|frame_skip|noop_max|img_.*")
_RENAMED = {"reward_clip": "clip_rewards"}  # every jaxrl environment has its own `reward_clip`
_INFO = ("reward", "terminated", "success", "is_success", "solved", "legal_action_mask")
_ACHIEVED = "Achievements/"  # Craftax's achievements, which are 100 or 0 at an episode's end
_SUCCESS = ("success", "is_success", "solved")


class EnvpoolPool(Pool):
    """Steps through envpool's XLA interface where that has a handler, or else by a callback."""

    def __init__(self, pool: Any, actions: Actions, cut: int | None, success_lasts: bool) -> None:
        obs, info = pool.reset()
        super().__init__(Outcome.start(obs, _used(info), len(pool)))
        self.pool, self.actions, self.cut = pool, actions, cut
        self.xla_step: Any = None
        self.was_cut = np.zeros(len(pool), bool)
        self.success = np.zeros(len(pool)) if success_lasts else None
        arrays = [*pool.spec.state_array_spec.values(), *pool.spec.action_array_spec.values()]
        # That interface takes no doubles, and cannot reset a single environment.
        has_doubles = any(np.dtype(array.dtype).itemsize > 4 for array in arrays)
        if cut is None and not has_doubles and not success_lasts:
            with contextlib.suppress(RuntimeError):  # as on macOS and Windows
                self.handle, _, _, self.xla_step = pool.xla()
                has_cuda = all(cuda is not None for _, (_, _, (_, cuda)) in pool._xla())
                self.platforms = ("cpu", "cuda") if has_cuda else ("cpu",)

    def step(self, actions: np.ndarray) -> Outcome:
        outcome = Outcome(*self.pool.step(self.actions.decode(actions, np)))
        elapsed, outcome = outcome.info["elapsed_step"], outcome._replace(info=_used(outcome.info))
        if self.success is not None:
            self.success = np.maximum(self.success, outcome.info["success"]) * (elapsed > 0)
            outcome.info["success"] = self.success
        if self.cut is None:
            return outcome
        if len(due := np.flatnonzero(self.was_cut).astype(np.int32)):
            # These environments stepped past the end of the episode, so a reset replaces that step.
            obs, info = self.pool.reset(due)
            fresh, places = Outcome.start(obs, _used(info), len(due)), info["env_id"]
            outcome = jax.tree.map(lambda x, new: _with_rows(x, places, new), outcome, fresh)
        late = (elapsed >= self.cut) & ~self.was_cut
        self.was_cut = late & ~outcome.terminated & ~outcome.truncated
        return outcome._replace(truncated=outcome.truncated | self.was_cut)

    def traced_step(self, handle: Array, actions: Array) -> tuple[Array, Outcome]:
        if self.xla_step is None:
            return super().traced_step(handle, actions)
        native = dict.fromkeys(self.platforms, self._native_step)
        return jax.lax.platform_dependent(handle, actions, default=super().traced_step, **native)

    def _native_step(self, handle: Array, actions: Array) -> tuple[Array, Outcome]:
        dtype = list(self.pool.spec.action_array_spec.values())[-1].dtype
        handle, values = self.xla_step(handle, self.actions.decode(actions, jnp).astype(dtype))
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
    cut: int | None = opaque()  # the time limit, if the pool has to enforce it
    info_names: tuple[str, ...] = opaque()  # the entries of the task's `info` that jaxrl reads

    @property
    def eval_episodes(self) -> int:
        return self.family.eval_episodes

    @property
    def options(self) -> dict[str, Any]:
        config = _envpool().make_spec(self.task, **dict(self.config)).config._asdict()
        return {name: option.default for name, option in _options(config).items()}

    @property
    def blank_stats(self) -> dict[str, np.ndarray]:
        zero = np.zeros((), np.float32)
        if self.family.name == "Atari":
            return {"reward": zero, "game_over": np.zeros((), bool)}
        succeeds = self.family.name == "MiniGrid" or {*_SUCCESS} & {*self.info_names}
        return {"success": zero} if succeeds else _achieved(dict.fromkeys(self.info_names, zero))

    def open(self, seeds: list[int]) -> Pool:
        # Rendering support slows some tasks, so only a pool of one, as used for videos, has it.
        drawing = {"render_mode": "rgb_array"} if len(seeds) == 1 else {}
        arguments = {"num_envs": len(seeds), "seed": seeds, **drawing, **dict(self.config)}
        if self.family.name == "ViZDoom":
            # Each game would make this folder as it starts, and one that loses the race exits.
            Path("_vizdoom").mkdir(exist_ok=True)
        with _explained(self.task):
            pool = _envpool().make_gymnasium(self.task, **arguments)
            actions = self.spec.constants["actions"]
            return EnvpoolPool(pool, actions, self.cut, self.family.success_lasts)

    def observe(self, outcome: Outcome) -> tuple[Outcome, dict[str, Array]]:
        (obs, mask), info = split_mask(outcome.obs), outcome.info
        if starts := self.spec.constants.get("starts"):
            obs = from_zero(obs, starts)
        mask = info.get("legal_action_mask") if mask is None else mask
        shown = {} if mask is None else {"mask": flat_mask(mask, jnp, len(outcome.reward))}
        told = [info[name] for name in _SUCCESS if name in info]
        stats = {"success": jnp.float32(told[0])} if told else _achieved(info)
        # envpool reports every ending on the last step as a truncation.
        terminated = outcome.terminated | (outcome.truncated & (info.get("terminated", 0) > 0))
        if self.family.name == "Atari":
            # A lost life ends an episode for learning, but the score runs on to the game's end.
            game_over = (info["terminated"] > 0) | outcome.truncated
            stats = {"reward": info["reward"], "game_over": game_over}
        if self.family.name == "MiniGrid":
            terminated |= outcome.truncated & (outcome.reward != 0)
            stats = {"success": jnp.float32(terminated & (outcome.reward > 0))}
        return outcome._replace(obs=self.laid_out(obs), terminated=terminated, info=shown), stats

    def laid_out(self, obs: Any) -> Any:
        """Converts a batch of envpool's observations to the layout of `spec`."""
        if self.family.name == "MiniGrid":
            return minigrid.encode(obs, self.spec.obs)
        return jnp.moveaxis(obs, 1, -1) if self.family.channels_first else obs


def find(name: str) -> str:
    """Returns a task's id. A name without a version gives the latest version."""
    return find_id("envpool", name, _envpool().list_all_envs(), "envpool.list_all_envs()")


def defaults(task: str) -> dict[str, Any]:
    return make(task, {}).options


def make(task: str, options: dict[str, Any]) -> EnvpoolEnv:
    """Makes a task. `options` change its envpool configuration."""
    envpool, family = _envpool(), family_of(task)
    config = dict(family.defaults)
    with _explained(task):
        known = _options(envpool.make_spec(task, **config).config._asdict())
        parsed = parse_values(known, options, "environment option")
        written = {ours: theirs for theirs, ours in _RENAMED.items()}
        config |= {written.get(key, key): value for key, value in parsed.items()}
        if "auto_reset" in config:  # either way, its episodes are the same
            config["auto_reset"] = False
        cut = None if family.keeps_limit else config.get("max_episode_steps")
        if cut and cut > (own := known["max_episode_steps"].default) and family.name != "ToyText":
            raise BadInput(
                f"{task} ends after {own} steps whatever the options say. Lower max_episode_steps."
            )
        described = envpool.make_spec(task, **config)
        obs_space, action_space = described.observation_space, described.action_space
    if described.config.max_num_players > 1:
        raise BadInput(f"{task} has several players, but only envpool's one-player tasks work.")
    obs, mask = split_mask(jax.tree.map(_true_bounds, convert_space(obs_space)))
    told = [name for name in described.state_array_spec if name.startswith("info:")]
    info_names = tuple(_used({name.removeprefix("info:"): None for name in told}))
    if mask is None and "legal_action_mask" in info_names:
        mask = np.zeros(described.state_array_spec["info:legal_action_mask"].shape[-1])
    actions = Actions.of(_true_bounds(action_space), mask)
    constants = {"actions": actions, **start_constants(obs_space), **for_the_critic(obs)}
    if family.channels_first:
        obs = Box((*obs.shape[1:], obs.shape[0]), obs.dtype, 0, 255, channels_first=False)
    if task.startswith("Craftax-Classic-"):
        constants["score"] = crafter_score
    if family.name == "MiniGrid":
        obs, constants["vocabulary"] = minigrid.observation_spaces(task, obs), minigrid.VOCABULARY
    spec = Spec(obs, actions.space, mask is not None, constants=constants)
    return EnvpoolEnv(spec, task, family, tuple(sorted(config.items())), cut, info_names)


def family_of(task: str) -> Family:
    module = _envpool().registration.registry.specs[task][0].removeprefix("envpool.")
    return _FAMILIES.get(module) or _FAMILIES.get(module.partition(".")[0], _OTHER)


def _envpool() -> ModuleType:
    import envpool  # only when it is used: exports import this module to describe a task

    return envpool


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
    """Turns envpool's errors, which are about options or system libraries, into `BadInput`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own spaces' bounds
            yield
    except BadInput:
        raise
    except (ImportError, RuntimeError, ValueError) as error:
        raise BadInput(f"envpool cannot make {task}: {error}") from error


def _used(info: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in info.items() if name in _INFO or name.startswith(_ACHIEVED)}


def _achieved(info: dict[str, Any]) -> dict[str, Any]:
    own = {name: x > 0 for name, x in info.items() if name.startswith(_ACHIEVED)}
    return {name.replace(_ACHIEVED, "achieved_"): jnp.float32(x) for name, x in own.items()}


def _with_rows(x: np.ndarray, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    x = np.array(x)
    x[places] = rows
    return x


def _true_bounds(space: Any) -> Any:
    """Restores infinite bounds, which envpool gives as the smallest and largest positive float."""
    if not hasattr(space, "low") or space.dtype.kind != "f":
        return space
    unbounded = (space.high >= np.finfo(np.float32).max) & (np.abs(space.low) < 1e-37)
    if not unbounded.any():
        return space
    low, high = (np.where(unbounded, *x) for x in ((-np.inf, space.low), (np.inf, space.high)))
    return Box(space.shape, space.dtype, low, high)
