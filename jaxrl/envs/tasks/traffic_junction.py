"""Traffic Junction (Sukhbaatar et al. 2016, arXiv:1605.07736), with the rules of IC3Net's paper."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.tasks.roads import Layout, roads
from jaxrl.envs.tasks.team_grid import count_at, draw_team, windows
from jaxrl.envs.team import TeamEnv
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.types import PyTree, Spec, TimeStep

_DELAY_COST, _CRASH_COST = 0.01, 10.0
_GRASS, _ROAD = (205, 225, 195), (245, 245, 240)
_DRIVING, _BRAKING, _CRASHED = (60, 110, 190), (45, 50, 60), (215, 50, 50)


class Traffic(NamedTuple):
    """The state of an episode. Each field is [A], except for the last two."""

    alive: Array
    route: Array
    driven: Array  # cells along the route
    age: Array
    braked: Array  # the last action
    crashed: Array  # at any time in this episode
    time: Array


class TrafficJunction(TeamEnv):
    """Cars that cannot see each other advance (0) or brake (1) along fixed routes."""

    layout: Layout = static(
        "easy", "The map: one crossing (easy), one junction (medium) or four junctions (hard)."
    )
    cars: int = static(5, "How many cars can be on the road at once.", low=1, high=1000)
    vision: int = static(0, "How many cells a car sees in each direction.", low=0, high=20)
    add_rate_start: float = traced(
        0.1,
        "The probability that an entry adds a car on a step, at the start of training.",
        low=0,
        high=1,
    )
    add_rate: float = traced(
        0.3,
        "The probability of adding a car after the curriculum, and in evaluation.",
        low=0,
        high=1,
    )
    curriculum_start: float = traced(
        0.125, "The fraction of training after which the add rate begins to rise.", low=0, high=1
    )
    curriculum_end: float = traced(
        0.625,
        "The fraction of training at which the add rate reaches its final value.",
        low=0,
        high=1,
    )
    reset_slots: bool = static(False, "Hide the previous car's last action from a new car.")

    @property
    def spec(self) -> Spec:
        seen = (2 * self.vision + 1) ** 2
        obs = {
            "car": Box((2,)),
            "cells": MultiDiscrete((roads(self.layout).off_road + 2,) * seen),
            "counts": Box((seen,)),
        }
        return Spec(obs, Discrete(2), agents=self.cars, horizon=self.max_steps)

    def rate_at(self, progress: ArrayLike) -> Array:
        """Returns the probability of adding a car at this progress. It changes in steps of 0.01."""
        span = jnp.maximum(self.curriculum_end - self.curriculum_start, 1e-9)
        risen = jnp.clip((progress - self.curriculum_start) / span, 0, 1)
        # The margin keeps rounding error from losing a whole step.
        steps = jnp.floor(100 * risen * (self.add_rate - self.add_rate_start) + 1e-3)
        rising = self.add_rate_start + steps / 100
        return jnp.where(jnp.asarray(progress) >= self.curriculum_end, self.add_rate, rising)

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Traffic, TimeStep]:
        zeros, nobody = jnp.zeros(self.cars, jnp.int32), jnp.zeros(self.cars, bool)
        state = Traffic(nobody, zeros, zeros, zeros, nobody, jnp.array(False), jnp.int32(0))
        others = self._reports(state, nobody, progress)
        return state, TimeStep.start(self._observe(state), agents=self.cars, **others)

    def step(
        self, state: Traffic, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Traffic, TimeStep]:
        driven = state.driven + (state.alive & (action == 0))
        completed = state.alive & (driven == jnp.asarray(roads(self.layout).lengths)[state.route])
        alive = state.alive & ~completed
        state = state._replace(
            alive=alive,
            driven=jnp.where(alive, driven, 0),
            age=jnp.where(alive, state.age + 1, 0),
            braked=jnp.where(alive, action == 1, state.braked & (not self.reset_slots)),
        )
        state = self._add_cars(state, key, self.rate_at(progress))
        crashes = self._crashes(state)
        reward = -_DELAY_COST * state.age - _CRASH_COST * crashes
        state = state._replace(crashed=state.crashed | crashes.any(), time=state.time + 1)
        others = self._reports(state, completed, progress)
        return state, self.outcome(self._observe(state), reward, state.time, **others)

    def render(self, state: Traffic, extras: PyTree = None) -> np.ndarray:
        layout = roads(self.layout)
        ground = np.where(layout.ids[..., None] == layout.off_road, _GRASS, _ROAD)
        colours = [
            (_CRASHED if crash else _BRAKING if braked and age else _DRIVING) if alive else None
            for alive, crash, braked, age in zip(
                state.alive, self._crashes(state), state.braked, state.age, strict=True
            )
        ]
        return draw_team(ground, np.asarray(self._places(state)), colours, extras)

    def _add_cars(self, state: Traffic, key: Array, rate: Array) -> Traffic:
        layout = roads(self.layout)
        choices = len(layout.routes) // layout.entries
        alive, route = state.alive, state.route
        for entry, (chance, slot, way) in enumerate(jax.random.uniform(key, (layout.entries, 3))):
            rank = jnp.cumsum(~alive) - 1
            added = (chance < rate) & ~alive & (rank == jnp.floor(slot * (rank[-1] + 1)))
            route = jnp.where(added, entry * choices + (way * choices).astype(jnp.int32), route)
            alive |= added
        return state._replace(alive=alive, route=route)

    def _places(self, state: Traffic) -> Array:
        return jnp.asarray(roads(self.layout).routes)[state.route, state.driven]

    def _crashes(self, state: Traffic) -> Array:
        places = self._places(state)
        return state.alive & (count_at(places, places, state.alive) > 1)

    def _observe(self, state: Traffic) -> dict[str, Array]:
        layout, places, alive = roads(self.layout), self._places(state), state.alive[:, None]
        cells = windows(places, self.vision)
        padded = jnp.asarray(np.pad(layout.ids, self.vision, constant_values=layout.off_road))
        ids = padded[cells[..., 0] + self.vision, cells[..., 1] + self.vision]
        car = jnp.stack([state.braked, state.route / (len(layout.routes) - 1)], -1)
        return {
            "car": car * alive,
            "cells": jnp.where(alive, ids, layout.off_road + 1),
            "counts": count_at(cells, places, state.alive) * alive,
        }

    def _reports(self, state: Traffic, completed: Array, progress: ArrayLike) -> dict[str, Any]:
        stats = {"success": ~state.crashed, "add_rate": self.rate_at(progress)}
        return {"alive": state.alive, "labels": {"completed": completed}, "stats": stats}


TRAFFIC_JUNCTION = {
    "TrafficJunction-easy": TrafficJunction(),
    "TrafficJunction-medium": TrafficJunction(
        layout="medium", cars=10, max_steps=40, add_rate_start=0.05, add_rate=0.2
    ),
    "TrafficJunction-hard": TrafficJunction(
        layout="hard", cars=20, max_steps=60, add_rate_start=0.02, add_rate=0.05
    ),
}
