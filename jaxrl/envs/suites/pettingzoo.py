"""The adapter for PettingZoo's parallel environments."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import re
from typing import Any

import numpy as np
import pettingzoo
from pettingzoo.env_registry.exceptions import FailedToImport

from jaxrl.envs.actions import Actions
from jaxrl.envs.host import Outcome
from jaxrl.envs.options import arguments_of, blaming, find_id, parse_options
from jaxrl.envs.roster import Roster
from jaxrl.envs.simulators import (
    LATE_MASK,
    Factory,
    InfoStats,
    Observations,
    PythonEnv,
    Rules,
    some_action,
)
from jaxrl.errors import BadInput
from jaxrl.settings import parse_values
from jaxrl.spaces import Box
from jaxrl.types import Spec


class Parallel(Rules):
    """The rules for a parallel environment, whose episode lasts while any agent is active.

    An inactive agent observes zeros and receives no reward.
    """

    def __init__(self, sample: Any) -> None:
        names = sample.possible_agents
        self.seers = {name: Observations(sample.observation_space(name)) for name in names}
        obs, first = sample.reset(seed=0)
        masks = copy.deepcopy(self._masks(obs, first))
        actions = {name: Actions.of(sample.action_space(name), masks[name]) for name in names}
        self.roster = Roster(names, [x.spaces for x in self.seers.values()], [*actions.values()])
        self.masked = self.roster.needs_mask or any(x is not None for x in masks.values())
        self.state = None
        # In rock-paper-scissors, a dict takes the place of the method.
        with contextlib.suppress(NotImplementedError, AttributeError, TypeError):
            if isinstance(state := sample.state(), np.ndarray):
                self.state = Box(state.shape, np.uint8 if state.dtype == np.uint8 else np.float32)
        infos = sample.step({x: some_action(actions[x], masks[x]) for x in sample.agents})[-1]
        self.figures = InfoStats([*self._own(first), *self._own(infos)])

    def reset(self, env: Any, seed: int | None) -> Outcome:
        obs, infos = env.reset(seed=seed)
        return self._row(env, [], obs, {}, {}, {}, infos)

    def step(self, env: Any, action: np.ndarray) -> tuple[Outcome, bool]:
        own, acting = self.roster.decode(action, np), list(env.agents)
        row = self._row(env, acting, *env.step({name: own[name] for name in acting}))
        return row, bool(row.truncated)

    def _masks(self, obs: Any, infos: Any) -> dict[Any, Any]:
        return {
            name: seer.mask(obs[name], infos.get(name, {})) if name in obs else None
            for name, seer in self.seers.items()
        }

    def _own(self, infos: Any) -> list[dict[str, Any]]:
        return [infos[name] for name in self.seers if name in infos]

    def _row(self, env: Any, acted: list[Any], obs: Any, *others: Any) -> Outcome:
        (rewards, terminated, truncated, infos), roster = others, self.roster
        playing = [x for x in env.agents if not (terminated.get(x) or truncated.get(x))]
        last = bool(acted) and not playing
        seen = [x.read(obs[name]) if name in obs else x.blank() for name, x in self.seers.items()]
        given = {
            "alive": roster.gather(dict.fromkeys(acted if last else playing, True), bool, np),
            "figures": self.figures.read(*self._own(infos), last=last),
        }
        masks = list(self._masks(obs, infos).values())
        if self.masked:
            given["mask"] = roster.masks(masks, np)
        elif any(mask is not None for mask in masks):
            raise BadInput(LATE_MASK)
        if self.state is not None:
            given["state"] = np.array(env.state(), self.state.dtype)
        reward, ended = roster.gather(rewards, np.float32, np), roster.gather(terminated, bool, np)
        return Outcome(roster.stack(seen, np), reward, ended, np.array(last), given)


def find(name: str) -> str:
    """Returns the registered id. The name may be written like a module, or omit its family."""
    ids = _registry()
    family, _, game = re.sub(r"_v(\d+)$", r"-v\1", name.replace(".", "/")).rpartition("/")
    if not family or family == "mpe2":
        families = {x.split("/")[0] for x in ids if re.search(rf"/{re.escape(game)}(-v|$)", x)}
        family = min(families, default="mpe")
    return find_id("PettingZoo", f"{family}/{game}", ids, "pettingzoo.parallel_registry")


def maker(name: str) -> Any:
    with contextlib.closing(_construct(name)) as sample:
        return type(sample.unwrapped)


def defaults(name: str) -> dict[str, Any]:
    with contextlib.closing(_construct(name)) as sample:
        game = sample.unwrapped
    # Most games pass their keywords on to a class inside.
    inside = arguments_of(type(game.env)) if "env" in vars(game) else {}
    own = inside | arguments_of(type(game))
    return {option: x for option, x in own.items() if option != "render_mode"}


def make(name: str, options: dict[str, Any]) -> PythonEnv:
    factory = functools.partial(_construct, name, **parse_options(defaults(name), options))
    with blaming(name, options):
        env = adapt(factory(), {}, factory)
    return env.replace(drawing_factory=functools.partial(factory, render_mode="rgb_array"))


def adapt(sample: Any, options: dict[str, Any], factory: Factory | None = None) -> PythonEnv:
    """Adapts a factory, given one environment that it made. With no factory, copies `sample`."""
    parse_values({}, options, "environment option")
    if not isinstance(sample, pettingzoo.ParallelEnv):
        raise BadInput(
            "This environment's agents take turns, but jaxrl's act at once. Make it with "
            "parallel_env, or wrap it in pettingzoo.utils.turn_based_aec_to_parallel."
        )
    if factory is None:
        factory = functools.partial(copy.deepcopy, sample)
        sample = factory()
    with contextlib.closing(sample):
        rules = Parallel(sample)
    roster = rules.roster
    team = len(roster.names), None, roster.constants, rules.state
    return PythonEnv(Spec(roster.obs, roster.action, rules.masked, *team), factory, rules)


def _registry() -> dict[str, Any]:
    if importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers its games
    return pettingzoo.parallel_registry


def _construct(name: str, **arguments: Any) -> Any:
    try:
        return pettingzoo.make("parallel", _registry()[name], **arguments)
    except FailedToImport as error:
        raise BadInput(f"PettingZoo cannot make {name}: {error}") from None
