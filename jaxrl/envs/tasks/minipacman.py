"""MiniPacman (Weber, Racanière et al. 2017, arXiv:1707.06203): one game, five reward schemes."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.drawing import enlarge
from jaxrl.errors import BadInput
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Env, PyTree, Spec, TimeStep

Mode = Literal["regular", "avoid", "hunt", "ambush", "rush"]

EMPTY, WALL, FOOD, PILL, PLAYER, GHOST, EDIBLE_GHOST = range(7)
PALETTE = ((0, 0, 0), (1, 1, 1), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 1, 0))
# The reward for each step, and then for each event: food, pill, ghost eaten, death.
REWARDS: dict[Mode, tuple[float, ...]] = {
    "regular": (0, 1, 2, 5, 0),
    "avoid": (0.1, -0.1, -5, -10, -20),
    "hunt": (0, 0, 1, 10, -20),
    "ambush": (0, -0.1, 0, 10, -20),
    "rush": (0, -0.1, 10, 0, 0),
}
MOVES = np.array([(0, 0), (0, 1), (-1, 0), (0, -1), (1, 0)], np.int32)  # stay, right, up, ...
HEADINGS = MOVES[1:]
PILLS, MAX_GHOSTS, FULL_POWER = 2, 8, 20
_WANDER_PROBABILITY = 0.05
_AVOID_LEVEL_STEPS = 128
_EXTRA_WALLS = ((1, 6), (2, 3), (2, 9), (3, 4), (4, 7), (5, 2), (6, 5), (6, 7), (6, 9))


class Game(NamedTuple):
    """The state of a game. Cells are (row, column)."""

    player: Array  # [2]
    food: Array  # [rows, columns]
    pills: Array  # [PILLS, 2]
    pills_left: Array  # [PILLS]
    ghosts: Array  # [MAX_GHOSTS, 2]
    ghosts_left: Array  # [MAX_GHOSTS]
    headings: Array  # [MAX_GHOSTS]; indices into HEADINGS
    power: Array
    level: Array  # from 1
    level_time: Array
    time: Array


@functools.cache
def maze(rows: int, columns: int) -> np.ndarray:
    """[rows, columns], true at walls: a border, a lattice of pillars, and mirrored extra walls."""
    if rows % 2 == 0 or columns % 2 == 0:
        raise BadInput(f"A maze of {rows} x {columns} has an even side. Make rows and columns odd.")
    walls = np.ones((rows, columns), bool)
    walls[1:-1, 1:-1] = False
    walls[::2, ::2] = True
    for row, column in _EXTRA_WALLS:
        if row <= rows // 2 and column <= columns // 2:
            denser = walls.copy()
            denser[np.ix_([row, -1 - row], [column, -1 - column])] = True
            if _is_playable(~denser):
                walls = denser
    return walls


def _is_playable(free: np.ndarray) -> bool:
    """Whether all cells connect, with no dead end to trap a ghost, which never reverses."""
    reached = np.zeros_like(free)
    reached[1, 1] = True
    while (frontier := free & ~reached & (_neighbours(reached) > 0)).any():
        reached |= frontier
    return bool(np.all(~free | (reached & (_neighbours(free) >= 2))))


def _neighbours(cells: np.ndarray) -> np.ndarray:
    return np.sum([np.roll(cells, move, (0, 1)) for move in HEADINGS], 0)


class MiniPacman(Env):
    """Eat food, pills and ghosts in a maze, seen at one pixel for each cell."""

    mode: Mode = static("regular", "The reward scheme, which also decides what ends a level.")
    rows: int = static(15, "The maze's height, which must be odd.", low=5, high=99)
    columns: int = static(19, "The maze's width, which must be odd.", low=5, high=99)
    max_steps: int = static(1000, "Truncate episodes after this many steps.", low=1, below=2**31)
    level_steps: int | None = static(
        None,
        "Also end a level after this many steps; none is 128 in avoid mode, otherwise no limit.",
        low=1,
        below=2**31,
    )

    @property
    def walls(self) -> np.ndarray:
        return maze(self.rows, self.columns)

    @property
    def spec(self) -> Spec:
        step_reward, *event_rewards = REWARDS[self.mode]
        constants = {
            "palette": PALETTE,
            "sprites": (("player", (PLAYER,)), ("ghost", (GHOST, EDIBLE_GHOST))),
            "step_reward": step_reward,
            "event_rewards": tuple(event_rewards),
        }
        frame = Box((*self.walls.shape, 3), low=0, high=1)
        return Spec(frame, Discrete(len(MOVES)), constants=constants)

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Game, TimeStep]:
        game = self._new_level(key, jnp.int32(1), jnp.int32(0))
        obs, others = self._observe(game, jnp.zeros(4, bool), jnp.array(False))
        return game, TimeStep.start(obs, **others)

    def step(
        self, state: Game, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Game, TimeStep]:
        ghost_key, level_key = jax.random.split(key)
        game = state._replace(
            time=state.time + 1,
            level_time=state.level_time + 1,
            power=jnp.maximum(state.power - 1, 0),
        )
        game, ate_food, ate_pill = self._move_player(game, action)
        game, contact = self._move_ghosts(game, ghost_key)
        died = contact & (game.power == 0)
        events = jnp.stack([ate_food, ate_pill, contact & ~died, died])
        step_reward, *event_rewards = REWARDS[self.mode]
        reward = step_reward + jnp.where(events, jnp.array(event_rewards), 0).sum()

        cleared = self._level_is_over(game) & ~died
        following = self._new_level(level_key, game.level + 1, game.time)
        game = optax.tree.where(cleared, following, game)
        obs, others = self._observe(game, events, ~cleared & ~died)
        return game, TimeStep.after(obs, reward, died, game.time >= self.max_steps, **others)

    def render(self, state: Game, extras: PyTree = None) -> np.ndarray:
        return enlarge(255 * np.asarray(_painted(self._cells(state), state.power)))

    def _new_level(self, key: Array, level: Array, time: Array) -> Game:
        free = jnp.asarray(np.argwhere(~self.walls), jnp.int32)
        draws = jax.random.uniform(key, (1 + PILLS + 2 * MAX_GHOSTS,))
        placing, spawning, heading = jnp.split(draws, [1 + PILLS, 1 + PILLS + MAX_GHOSTS])
        placed = free[_below(len(free), placing)]
        reach = min(self.rows, self.columns) // 3
        offsets = free - placed[0]
        distant = ((offsets < -reach) | (offsets >= reach)).any(-1)
        ranks = _below(distant.sum(), spawning)
        return Game(
            player=placed[0],
            food=jnp.asarray(~self.walls),
            pills=placed[1:],
            pills_left=jnp.ones(PILLS, bool),
            ghosts=free[(distant.cumsum() <= ranks[:, None]).sum(-1)],
            ghosts_left=jnp.arange(MAX_GHOSTS) <= (level - 1) // 2,
            headings=_below(len(HEADINGS), heading),
            power=jnp.int32(0),
            level=level,
            level_time=jnp.int32(0),
            time=time,
        )

    def _move_player(self, game: Game, action: Array) -> tuple[Game, Array, Array]:
        """Moves the player. Also returns whether it ate food, and whether it ate a pill."""
        target = game.player + jnp.asarray(MOVES)[action]
        player = jnp.where(self._is_free(target), target, game.player)
        here = self._marked(player[None], jnp.ones(1, bool))
        pill = _only_first(game.pills_left & (game.pills == player).all(-1))
        moved = game._replace(
            player=player,
            food=game.food & ~here,
            pills_left=game.pills_left & ~pill,
            power=jnp.where(pill.any(), FULL_POWER, game.power),
        )
        return moved, (game.food & here).any(), pill.any()

    def _move_ghosts(self, game: Game, key: Array) -> tuple[Game, Array]:
        """Moves the ghosts in turn until one meets the player. Also returns whether one did."""
        moving, wandering, turning = jax.random.uniform(key, (3, MAX_GHOSTS))
        probability = (0.4 + 0.1 * game.level) * jnp.where(game.power > 0, 0.5, 1)
        moves = (moving < probability) & (game.ghosts != game.player).any(-1)
        headings = self._headings(game, wandering < _WANDER_PROBABILITY, turning)
        ghosts = game.ghosts + moves[:, None] * jnp.asarray(HEADINGS)[headings]
        met = _only_first(game.ghosts_left & (ghosts == game.player).all(-1))
        moves &= game.ghosts_left & (met.cumsum() == met)
        moved = game._replace(
            ghosts=jnp.where(moves[:, None], ghosts, game.ghosts),
            headings=jnp.where(moves, headings, game.headings),
            ghosts_left=game.ghosts_left & ~(met & (game.power > 0)),
        )
        return moved, met.any()

    def _headings(self, game: Game, wanders: Array, draws: Array) -> Array:
        """Returns [MAX_GHOSTS] headings: the direction that each ghost takes if it moves."""
        ways, current = jnp.arange(len(HEADINGS)), game.headings[:, None]
        exits = self._is_free(game.ghosts[:, None] + HEADINGS)  # [MAX_GHOSTS, ways]
        allowed = exits & (ways != (current + 2) % len(HEADINGS))
        towards = ((game.player - game.ghosts)[:, None] * HEADINGS).sum(-1)
        drawn = allowed.cumsum(-1) > _below(allowed.sum(-1), draws)[:, None]
        chasing = jnp.where(wanders[:, None], drawn, towards)
        at_junction = jnp.where(game.power > 0, -towards, chasing)
        preference = jnp.where(exits.sum(-1, keepdims=True) > 2, at_junction, ways == current)
        return jnp.where(allowed, preference, -jnp.inf).argmax(-1)

    def _level_is_over(self, game: Game) -> Array:
        goals = {"hunt": game.ghosts_left, "ambush": game.ghosts_left, "rush": game.pills_left}
        over = ~goals.get(self.mode, game.food).any()
        limit = self.level_steps or (_AVOID_LEVEL_STEPS if self.mode == "avoid" else None)
        return over if limit is None else over | (game.level_time >= limit)

    def _observe(self, game: Game, events: Array, follows: Array) -> tuple[Array, PyTree]:
        """`follows` is whether this frame continues the one before."""
        cells = self._cells(game)
        labels = {"cells": cells, "events": events, "follows": follows}
        return _painted(cells, game.power), {"labels": labels, "stats": {"level": game.level}}

    def _cells(self, game: Game) -> Array:
        """[rows, columns]: what is seen in each cell. Later layers cover earlier ones."""
        ghost = jnp.where(game.power > 0, EDIBLE_GHOST, GHOST)
        cells = jnp.where(self.walls, WALL, jnp.where(game.food, FOOD, EMPTY))
        cells = jnp.where(self._marked(game.pills, game.pills_left), PILL, cells)
        cells = jnp.where(self._marked(game.ghosts, game.ghosts_left), ghost, cells)
        cells = jnp.where(self._marked(game.player[None], jnp.ones(1, bool)), PLAYER, cells)
        return cells.astype(jnp.uint8)

    def _marked(self, places: Array, present: Array) -> Array:
        """[N, 2], [N] -> [rows, columns], true wherever one that is present stands."""
        indices = jnp.where(present, places[:, 0] * self.columns + places[:, 1], -1)
        return (indices[:, None] == jnp.arange(self.walls.size)).any(0).reshape(self.walls.shape)

    def _is_free(self, places: Array) -> Array:
        return jnp.asarray(~self.walls)[places[..., 0], places[..., 1]]


def _painted(cells: Array, power: Array) -> Array:
    """An edible ghost fades from yellow to red as the power runs out."""
    palette = jnp.array(PALETTE, jnp.float32).at[EDIBLE_GHOST, 1].set(power / FULL_POWER)
    return palette[cells]


def _below(count: ArrayLike, uniform: Array) -> Array:
    """Uniform integers from 0 to count - 1."""
    return (uniform * count).astype(jnp.int32)


def _only_first(flags: Array) -> Array:
    return flags & (flags.cumsum() == 1)
