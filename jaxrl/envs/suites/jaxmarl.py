"""The adapter for JaxMARL."""

import contextlib
import io
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxmarl import environments
from jaxmarl.environments import SMAX, HeuristicEnemySMAX, SimpleMPE
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
from jaxmarl.wrappers import baselines

from jaxrl.envs.actions import Actions
from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.roster import Roster
from jaxrl.envs.suites import game
from jaxrl.envs.suites.game import Row
from jaxrl.envs.suites.jaxmarl_pictures import picture
from jaxrl.envs.wrappers import Play, TransformReward
from jaxrl.errors import BadInput
from jaxrl.settings import Setting
from jaxrl.types import Env, PyTree

_BATTLES = {f"SMAX_{name}": scenario for name, scenario in MAP_NAME_TO_SCENARIO.items()}
_LOGGING = baselines.LogWrapper, baselines.OvercookedV2LogWrapper, baselines.SMAXLogWrapper
_KITCHENS = environments.Overcooked, environments.OvercookedV2
# The options that jaxrl adds to Overcooked.
_SHAPING = {"shaped_reward": False, "shaping_horizon": 1.0}


class Team(game.Game):
    """A JaxMARL game. The state is a pair: the game's own state, and which agents are alive."""

    def __init__(self, env: Any) -> None:
        self.env, self.agents = env, len(env.agents)
        obs, state = jax.eval_shape(env.reset, np.zeros(2, np.uint32))
        if not (isinstance(obs, dict) and all(name in obs for name in env.agents)):
            raise BadInput(
                f"{type(env).__name__} does not give each agent's observation by name, as "
                "JaxMARL's interface asks. Choose another game."
            )
        masks = jax.eval_shape(self._masks, state) or {}
        actions = [Actions.of(_action_space(env, name), masks.get(name)) for name in env.agents]
        self.roster = Roster(env.agents, [game.boxes(obs[name]) for name in env.agents], actions)
        self.action, self.constants = self.roster.action, self.roster.constants

    def observation_spaces(self, obs: PyTree) -> PyTree:
        return self.roster.obs

    def start(self, key: Array) -> tuple[PyTree, Row]:
        obs, state = self.env.reset(key)
        alive = jnp.ones(len(self.env.agents), bool)
        return (state, alive), self._seen(obs, state, {})._replace(alive=alive)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        with contextlib.redirect_stdout(io.StringIO()):  # JaxNav prints as it is traced
            obs, own, rewards, dones, info = self.env.step_env(
                key, state[0], self.roster.decode(action, jnp)
            )
        last, done = dones["__all__"], self.roster.gather(dones, bool, jnp)
        reward = self.roster.gather(rewards, jnp.float32, jnp)
        row = self._seen(obs, own, info)._replace(reward=reward, last=last)
        row = self._ended(row, own, state[1], done)
        return (own, row.alive), row

    def draw(self, state: PyTree) -> np.ndarray:
        return picture(self.env, state[0])

    def _ended(self, row: Row, state: PyTree, alive: Array, done: Array) -> Row:
        alive &= ~done | row.last
        return row._replace(alive=alive, terminated=~alive | (row.last & ~self._is_cut(row, state)))

    def _is_cut(self, row: Row, state: PyTree) -> Array:
        """Whether only the time limit ends the episode. JaxMARL has one flag for both endings."""
        clock = getattr(state, "time", getattr(state, "step", None))
        limit = getattr(self.env, "max_steps", None)
        return jnp.array(False) if clock is None or limit is None else clock >= limit

    def _seen(self, obs: Any, state: PyTree, info: Any) -> Row:
        names, masks = self.roster.names, self._masks(state)
        mask = None
        if masks or self.roster.needs_mask:
            mask = self.roster.masks([masks and masks[name] for name in names], jnp)
        stacked = self.roster.stack([obs[name] for name in names], jnp)
        return Row(stacked, mask=mask, state=obs.get("world_state"))

    def _masks(self, state: PyTree) -> dict[str, Array] | None:
        if not hasattr(_action_space(self.env, self.env.agents[0]), "n"):
            return None
        with contextlib.suppress(NotImplementedError):
            return getattr(self.env, "get_legal_moves", self.env.get_avail_actions)(state)
        return None


class Battle(Team):
    """SMAX, in which a dead unit still shares the rewards of its side."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.constants = {**self.constants, "dead_share_rewards": True}

    def _ended(self, row: Row, state: PyTree, alive: Array, done: Array) -> Row:
        units = (state.state if hasattr(state, "state") else state).unit_alive
        allies, enemies = (side.any() for side in jnp.split(units, [self.env.num_allies]))
        stats = {"success": allies & ~enemies}
        return row._replace(alive=~done, terminated=~allies | ~enemies, stats=stats)


class Coins(Team):
    """The coin game, whose episodes end only at its two time limits."""

    def _is_cut(self, row: Row, state: PyTree) -> Array:
        return jnp.array(True)


class Riddle(Team):
    """The switch riddle, in which an answer is rewarded and terminates, even on the last day."""

    def _is_cut(self, row: Row, state: PyTree) -> Array:
        return super()._is_cut(row, state) & (row.reward == 0)


class Navigation(Team):
    """JaxNav, in which a robot may arrive or crash on the last step."""

    def _is_cut(self, row: Row, state: PyTree) -> Array:
        return super()._is_cut(row, state) & ~(state.goal_reached | state.move_term)

    def _masks(self, state: PyTree) -> None:
        """Allows all actions. JaxNav's own mask has the shape of a continuous action."""


class Body(Team):
    """MABrax. Brax's reset within a step would replace the final observation."""

    def __init__(self, env: Any) -> None:
        from brax.envs.wrappers.training import AutoResetWrapper

        plain = game.without_wrappers(env.env, "env", (AutoResetWrapper,))[0]
        super().__init__(game.with_attributes(env, env=plain))

    def _is_cut(self, row: Row, state: PyTree) -> Array:
        return jnp.asarray(state.info.get("truncation", 0)) > 0


class Kitchen(Team):
    """Overcooked, whose time steps carry its shaped reward as a label."""

    def _seen(self, obs: Any, state: PyTree, info: Any) -> Row:
        shaped = self.roster.gather(info.get("shaped_reward", {}), jnp.float32, jnp)
        return super()._seen(obs, state, info)._replace(labels={"shaped_reward": shaped})


class ShapedReward(TransformReward):
    """Adds the shaped reward for learning, with a weight that falls to 0 at progress `horizon`."""

    horizon: float = 1.0

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, row = super().step(state, action, key, progress)
        weight = jnp.maximum(0, 1 - progress / self.horizon)
        return state, row.replace(reward=row.reward + weight * row.labels["shaped_reward"])


_FAMILIES = {"CoinGame": Coins, "JaxNav": Navigation, "MABraxEnv": Body, "SwitchRiddle": Riddle}


def find(name: str) -> str:
    battle = f"SMAX_{name.removeprefix('SMAX').lstrip('_-/:')}"
    ids = [*jaxmarl.registered_envs, *_BATTLES]
    return (
        battle if battle in _BATTLES else find_id("JaxMARL", name, ids, "jaxmarl.registered_envs")
    )


def defaults(name: str) -> dict[str, Any]:
    if name in _BATTLES or name == "HeuristicEnemySMAX":
        own = arguments_of(SMAX) | arguments_of(HeuristicEnemySMAX)
        fixed = ("scenario", "num_allies", "num_enemies") if name in _BATTLES else ()
        return {option: x for option, x in own.items() if option not in fixed}
    try:
        cls = type(_construct(name, {}))
    except (TypeError, ValueError) as error:  # it needs another package, or a policy
        raise BadInput(f"JaxMARL cannot make {name} by its name: {error}") from None
    if issubclass(cls, SimpleMPE):  # each game sets most of its base's arguments itself
        own = arguments_of(cls.__init__) | {"max_steps": arguments_of(SimpleMPE)["max_steps"]}
        return {option: x for option, x in own.items() if option != "self"}
    return arguments_of(cls) | (_SHAPING if issubclass(cls, _KITCHENS) else {})


def make(name: str, options: dict[str, Any]) -> Env:
    arguments = parse_options(defaults(name), options)
    shaping = {option: arguments.pop(option) for option in _SHAPING if option in arguments}
    with blaming(name, options):
        return adapt(_construct(name, arguments), shaping)


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    env = game.without_wrappers(env, "_env", _LOGGING)[0]
    if isinstance(env, baselines.JaxMARLWrapper):
        raise BadInput(
            f"{type(env).__name__} wraps `step`, which resets and so loses the final observation. "
            "Pass the environment without it."
        )
    if isinstance(env, _KITCHENS):
        return _cooking(env, parse_options(_SHAPING, options))
    game.no_options(options)
    if hasattr(env, "num_allies"):
        return game.playable(Battle(env))
    families = (_FAMILIES[x.__name__] for x in type(env).__mro__ if x.__name__ in _FAMILIES)
    return game.playable(next(families, Team)(env))


def _cooking(env: Any, options: dict[str, Any]) -> Env:
    if not options.get("shaped_reward"):
        if "shaping_horizon" in options:
            raise BadInput("shaping_horizon has no effect without shaped_reward. Turn that on too.")
        return game.playable(Team(env))
    horizon = Setting("shaping_horizon", float, metadata={"above": 0})
    given = horizon.parse((_SHAPING | options)["shaping_horizon"])
    return ShapedReward(game.playable(Kitchen(env)), horizon=given)


def _construct(name: str, arguments: dict[str, Any]) -> Any:
    with jax.ensure_compile_time_eval(), contextlib.redirect_stdout(io.StringIO()):
        if name in _BATTLES:
            return HeuristicEnemySMAX(scenario=_BATTLES[name], **arguments)
        return jaxmarl.make(name, **arguments)


def _action_space(env: Any, name: str) -> Any:
    try:
        return env.action_space(name)
    except TypeError:  # some games have one space for all, and take no name
        return env.action_space()
