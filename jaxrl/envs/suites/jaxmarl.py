"""JaxMARL."""

import contextlib
import io
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
from jax import Array
from jaxmarl.environments import SMAX, HeuristicEnemySMAX, SimpleMPE
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
from jaxmarl.wrappers import baselines

from jaxrl.envs.actions import Actions
from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.roster import Roster
from jaxrl.envs.suites import game
from jaxrl.envs.suites.game import Row
from jaxrl.envs.suites.jaxmarl_pictures import picture
from jaxrl.errors import BadInput
from jaxrl.types import Env, PyTree

_BATTLES = {f"SMAX_{name}": scenario for name, scenario in MAP_NAME_TO_SCENARIO.items()}
_LOGGING = baselines.LogWrapper, baselines.OvercookedV2LogWrapper, baselines.SMAXLogWrapper


class Team(game.Game):
    """Its state is the game's own, and who is alive."""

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
        return (state, alive), self._seen(obs, state)._replace(alive=alive)

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Row]:
        obs, own, rewards, dones, _ = self.env.step_env(
            key, state[0], self.roster.decode(action, jnp)
        )
        last, done = dones["__all__"], self.roster.gather(dones, bool, jnp)
        reward = self.roster.gather(rewards, jnp.float32, jnp)
        row = self._ended(
            self._seen(obs, own)._replace(reward=reward, last=last), own, state[1], done
        )
        return (own, row.alive), row

    def draw(self, state: PyTree) -> np.ndarray:
        return picture(self.env, state[0])

    def _ended(self, row: Row, state: PyTree, alive: Array, done: Array) -> Row:
        """One flag stands for both kinds of ending, and only the clock tells which."""
        clock = getattr(state, "time", getattr(state, "step", None))
        limit = getattr(self.env, "max_steps", None)
        is_late = jnp.array(False) if clock is None or limit is None else clock >= limit
        alive &= ~done | row.last
        return row._replace(alive=alive, terminated=~alive | (row.last & ~is_late))

    def _seen(self, obs: Any, state: PyTree) -> Row:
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
    """SMAX, in which a fallen unit still shares what its side earns."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.constants = {**self.constants, "dead_share_rewards": True}

    def _ended(self, row: Row, state: PyTree, alive: Array, done: Array) -> Row:
        units = (state.state if hasattr(state, "state") else state).unit_alive
        allies, enemies = (side.any() for side in jnp.split(units, [self.env.num_allies]))
        stats = {"success": allies & ~enemies}
        return row._replace(alive=~done, terminated=~allies | ~enemies, stats=stats)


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
    cls = type(_construct(name, {}))
    if issubclass(cls, SimpleMPE):  # each game sets most of its base's arguments itself
        own = arguments_of(cls.__init__) | {"max_steps": arguments_of(SimpleMPE)["max_steps"]}
        return {option: x for option, x in own.items() if option != "self"}
    return arguments_of(cls)


def make(name: str, options: dict[str, Any]) -> Env:
    with blaming(name, options):
        return adapt(_construct(name, parse_options(defaults(name), options)), {})


def adapt(env: Any, options: dict[str, Any], factory: Any = None) -> Env:
    game.no_options(options)
    env = game.without_wrappers(env, "_env", _LOGGING)[0]
    if isinstance(env, baselines.JaxMARLWrapper):
        raise BadInput(
            f"{type(env).__name__} wraps `step`, which resets and so loses the final observation. "
            "Pass the environment without it."
        )
    return game.playable(Battle(env) if hasattr(env, "num_allies") else Team(env))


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
