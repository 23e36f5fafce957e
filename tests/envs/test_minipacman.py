import functools

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxrl
from jaxrl.envs.tasks import minipacman
from jaxrl.envs.tasks.minipacman import MAX_GHOSTS, PALETTE, Game, maze
from jaxrl.errors import BadInput

STAY, RIGHT, UP, LEFT, DOWN = range(5)
WALLS = maze(15, 19)
DRAWS = 2000
KEYS = np.random.default_rng(0).integers(2**32, size=(DRAWS, 2), dtype=np.uint32)
FAR = (13, 17)
ALWAYS = 16  # a level at which even an edible ghost moves in every step


def exits(walls):
    return sum(~np.roll(walls, move, (0, 1)) for move in minipacman.HEADINGS)[~walls]


def scene(player=(1, 1), ghosts=(FAR,), heading=RIGHT, pills=(FAR, FAR), food=None, **counts):
    """A game in the full maze. `food` lists cells; by default it is everywhere."""
    grid = ~WALLS
    if food is not None:
        grid = np.zeros_like(WALLS)
        grid[tuple(np.transpose(food))] = True
    counts = {"power": 0, "level": 1, "level_time": 0, "time": 0} | counts
    return Game(
        player=np.int32(player),
        food=grid,
        pills=np.resize(np.int32(pills), (2, 2)),
        pills_left=np.arange(2) < len(pills),
        ghosts=np.resize(np.int32(ghosts), (MAX_GHOSTS, 2)),
        ghosts_left=np.arange(MAX_GHOSTS) < len(ghosts),
        headings=np.full(MAX_GHOSTS, heading - 1, np.int32),
        **{name: np.int32(count) for name, count in counts.items()},
    )


@functools.cache
def stepper(mode, level_steps):
    env = jaxrl.make_env(f"MiniPacman-{mode}", level_steps=level_steps)
    return jax.jit(lambda game, action, key: env.step(game, action, key, 0.0))


def step(game, action=STAY, mode="regular", level_steps=None):
    return jax.device_get(stepper(mode, level_steps)(game, action, KEYS[0]))


@functools.cache
def many_stepper():
    return jax.jit(
        jax.vmap(lambda game, key: stepper("regular", None)(game, STAY, key)[0], (None, 0))
    )


def outcomes(game):
    """The states after DRAWS independent steps in which the player stays."""
    return jax.device_get(many_stepper()(game, KEYS))


def share_at(games, cell):
    return (games.ghosts[:, 0] == cell).all(-1).mean()


def test_the_full_maze_has_141_free_cells_and_28_junctions():
    assert (~WALLS).sum() == 141
    assert (exits(WALLS) > 2).sum() == 28


def test_mazes_of_any_size_are_connected_and_have_no_dead_ends():
    for rows in range(5, 25, 2):
        for columns in range(5, 25, 2):
            walls = maze(rows, columns)
            assert ndimage.label(~walls)[1] == 1, (rows, columns)
            assert exits(walls).min() == 2


def test_an_even_side_is_refused():
    with pytest.raises(BadInput, match="odd"):
        jaxrl.init(jaxrl.agents.A2C(), jaxrl.make_env("MiniPacman-rush", rows=8), KEYS[0])


def test_a_small_maze_starts_full_with_one_distant_ghost():
    env = jaxrl.make_env("MiniPacman-regular", rows=9, columns=11)
    games, rows = jax.device_get(jax.jit(jax.vmap(env.reset, (0, None)))(KEYS, 0.0))
    free = set(map(tuple, np.argwhere(~env.walls)))
    for places in (games.player, games.pills[:, 0], games.pills[:, 1], games.ghosts[:, 0]):
        assert set(map(tuple, places)) == free
    offsets = games.ghosts[:, 0] - games.player
    assert ((offsets < -3) | (offsets > 2)).any(-1).all()
    assert (games.food == ~env.walls).all()
    assert (games.ghosts_left.sum(-1) == 1).all()
    assert rows.obs.shape[1:] == env.spec.obs.shape == (9, 11, 3)


@pytest.mark.parametrize(("level", "ghosts"), [(2, 1), (3, 2), (6, 3), (40, 8)])
def test_later_levels_have_more_ghosts_outside_the_players_box(level, ghosts):
    games = outcomes(scene(food=[(1, 1)], level=level - 1, power=9, level_time=7, time=30))
    assert (games.ghosts_left.sum(-1) == ghosts).all()
    offsets = games.ghosts - games.player[:, None]
    assert ((offsets < -5) | (offsets > 4)).any(-1).all()
    assert {5, -6} <= set(offsets[..., 0][offsets[..., 1] == 0])
    first = jax.tree.map(lambda x: x[0], games)
    assert (first.level, first.power, first.level_time, first.time) == (level, 0, 0, 31)


def test_the_player_moves_unless_a_wall_blocks():
    ends = [tuple(step(scene((3, 7)), action)[0].player) for action in range(5)]
    assert ends == [(3, 7), (3, 8), (2, 7), (3, 6), (3, 7)]
    assert tuple(step(scene(), DOWN)[0].player) == (2, 1)


def test_food_is_eaten_once_and_pills_one_at_a_time():
    game, rewards = scene(pills=[(1, 1), (1, 1)]), []
    for _ in range(3):
        game, row = step(game)
        rewards.append((row.reward, game.power))
    assert rewards == [(3, 20), (2, 20), (0, 19)]


@pytest.mark.parametrize(
    ("mode", "nothing", "feast", "fatal_bite"),
    [
        ("regular", 0, 8, 1),
        ("avoid", 0.1, -15, -20),
        ("hunt", 0, 11, -20),
        ("ambush", 0, 9.9, -20.1),
        ("rush", 0, 9.9, -0.1),
    ],
)
def test_rewards_add_up_and_follow_from_the_events(mode, nothing, feast, fatal_bite):
    constants = jaxrl.make_env(f"MiniPacman-{mode}").spec.constants
    cases = [
        (scene(food=[FAR]), nothing, [0, 0, 0, 0]),
        (scene(ghosts=[(1, 2), FAR], pills=[(1, 2), FAR]), feast, [1, 1, 1, 0]),
        (scene(ghosts=[(1, 2), (1, 2)]), fatal_bite, [1, 0, 0, 1]),
    ]
    for game, reward, events in cases:
        row = step(game, RIGHT, mode)[1]
        assert row.labels["events"].tolist() == events
        assert row.reward == pytest.approx(reward)
        implied = constants["step_reward"] + np.dot(events, constants["event_rewards"])
        assert implied == pytest.approx(reward)
        assert row.terminated == row.last == events[3] != row.labels["follows"]


@pytest.mark.parametrize(
    ("mode", "goals"),
    [
        ("regular", {"food"}),
        ("avoid", {"food", "128 steps"}),
        ("hunt", {"ghosts"}),
        ("ambush", {"ghosts"}),
        ("rush", {"pills"}),
    ],
)
def test_each_mode_ends_a_level_on_its_own_goal(mode, goals):
    games = {
        "food": scene(food=[(1, 1)]),
        "ghosts": scene(ghosts=[(1, 1)], power=5),
        "pills": scene(pills=[(1, 1)]),
        "127 steps": scene(level_time=126),
        "128 steps": scene(level_time=127),
    }
    for name, game in games.items():
        row = step(game, mode=mode)[1]
        assert (row.stats["level"] == 2) == (name in goals) != row.labels["follows"]
        assert not row.last


def test_level_steps_ends_a_level_in_any_mode():
    levels = [step(scene(level_time=t), mode="hunt", level_steps=80)[0].level for t in (78, 79)]
    assert levels == [1, 2]


def test_the_step_cap_truncates():
    rows = [step(scene(time=time))[1] for time in (998, 999)]
    assert [(row.last, row.terminated) for row in rows] == [(False, False), (True, False)]


def test_power_runs_out_before_contact_and_death_beats_the_goal():
    game, row = step(scene(ghosts=[(1, 1)], food=[(1, 1)], power=1))
    assert row.terminated
    assert game.level == 1


def test_an_eaten_ghost_makes_the_later_ones_skip():
    ghosts = [(13, 1), (1, 1), (13, 3), (1, 2)]
    game, _ = step(scene((1, 2), ghosts, power=5, level=ALWAYS))
    assert game.ghosts[:4].tolist() == [[13, 2], [1, 2], [13, 3], [1, 2]]
    assert game.ghosts_left[:4].tolist() == [True, False, True, True]


@pytest.mark.parametrize(("level", "power", "share"), [(1, 0, 0.5), (4, 0, 0.8), (1, 5, 0.25)])
def test_how_often_a_ghost_moves(level, power, share):
    games = outcomes(scene(ghosts=[(13, 2)], level=level, power=power))
    assert share_at(games, (13, 3)) == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(
    ("ghost", "heading", "player", "power", "cell"),
    [
        ((1, 2), RIGHT, (1, 1), 0, (1, 3)),  # goes on in a corridor, past the player
        ((1, 1), LEFT, (1, 3), 0, (2, 1)),  # turns a corner
        ((1, 2), UP, (1, 1), 0, (1, 3)),  # starts facing a wall
        ((3, 7), UP, (3, 1), 5, (3, 8)),  # flees
        ((3, 7), UP, (13, 7), 5, (2, 7)),
        ((3, 7), DOWN, (13, 7), 5, (3, 8)),  # never reverses; a tie goes to the right
    ],
)
def test_where_a_ghost_must_go(ghost, heading, player, power, cell):
    assert share_at(outcomes(scene(player, [ghost], heading, power=power, level=ALWAYS)), cell) == 1


def test_at_a_junction_a_ghost_chases_but_sometimes_wanders():
    games = outcomes(scene((3, 1), [(3, 7)], DOWN, level=ALWAYS))
    assert share_at(games, (3, 6)) == pytest.approx(0.975, abs=0.012)
    assert share_at(games, (2, 7)) == 0


@pytest.mark.parametrize(("power", "green"), [(0, 0), (6, 0.25)])
def test_the_frame_its_labels_and_the_video_agree(power, green):
    ghosts, pills = [(13, 1)], [(13, 2), (5, 1)]
    game, row = step(scene(ghosts=ghosts, pills=pills, food=[FAR], power=power, level=ALWAYS))
    colours = [tuple(row.obs[cell]) for cell in [(1, 1), (13, 2), (5, 1), FAR, (0, 0), (1, 2)]]
    assert colours == [(0, 1, 0), (1, green, 0), (0, 1, 1), (0, 0, 1), (1, 1, 1), (0, 0, 0)]
    np.testing.assert_array_equal(np.array(PALETTE)[row.labels["cells"]], np.ceil(row.obs))
    picture = jaxrl.make_env("MiniPacman-regular").render(game)
    np.testing.assert_array_equal(picture[::16, ::16], np.uint8(255 * row.obs))
