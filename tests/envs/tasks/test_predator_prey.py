import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.predator_prey import Hunt
from jaxrl.errors import BadInput

KEY = jax.random.key(0)
UP, RIGHT, DOWN, LEFT, STAY = range(5)


def step(places, actions, time=0, **options):
    env = jaxrl.make_env("PredatorPrey-easy", **options)
    return jax.jit(env.step)(Hunt(np.array(places), time), np.array(actions), KEY, 1.0)


@pytest.mark.parametrize(
    ("level", "width", "random_steps", "bound"),
    [("easy", 29, 19.8, 4.7), ("medium", 936, 40.0, 10.4), ("hard", 3636, 80.0, 23.0)],
)
def test_the_levels_have_their_known_figures(level, width, random_steps, bound):
    env = jaxrl.make_env(f"PredatorPrey-{level}")
    assert env.spec.obs["cells"].choices + np.prod(env.spec.obs["counts"].shape) == width
    states = jax.jit(jax.vmap(lambda key: env.reset(key, 1.0)[0]))(jax.random.split(KEY, 2000))
    places = np.asarray(states.places)
    cells = places @ [env.size, 1]
    assert (np.diff(np.sort(cells)) > 0).all()
    assert set(cells.ravel()) == set(range(env.size**2))
    farthest = np.abs(places - places[:, -1:]).sum(-1).max(-1)
    assert farthest.mean() == pytest.approx(bound, rel=0.03)

    def advance(states, actions):
        states, rows = jax.vmap(env.step, (0, 0, None, None))(states, actions, KEY, 1.0)
        return states, rows.last

    actions = np.random.default_rng(0).integers(5, size=(env.max_steps, 2000, env.predators))
    last = np.asarray(jax.lax.scan(advance, states, actions)[1])
    assert last[-1].all()
    assert (last.argmax(0) + 1).mean() == pytest.approx(random_steps, abs=0.15)


@pytest.mark.parametrize(
    ("mode", "share"), [("mixed", 0), ("cooperative", 0.1), ("competitive", 0.025)]
)
def test_moves_rewards_and_endings(mode, share):
    state, row = step([(2, 2), (2, 1), (0, 0), (2, 2)], [UP, RIGHT, LEFT], mode=mode)
    assert state.places.tolist() == [[2, 2], [2, 2], [0, 0], [2, 2]]
    np.testing.assert_allclose(row.reward, [share, share, -0.05])
    assert not row.last
    assert not row.stats.get("success")
    row = step([(3, 2), (1, 2), (2, 3), (2, 2)], [UP, DOWN, LEFT], mode=mode)[1]
    assert row.last == (mode == "mixed")
    assert row.stats.get("success") == (None if mode == "competitive" else True)


def test_a_window_shows_cells_the_border_and_counts():
    obs = step([(0, 0), (0, 0), (1, 0), (1, 1)], [STAY] * 3, vision=1)[1].obs
    assert obs["cells"][0].tolist() == [26, 26, 26, 26, 0, 1, 26, 5, 6]
    assert obs["counts"][0].T.tolist() == [[0] * 8 + [1], [0, 0, 0, 0, 2, 0, 0, 1, 0]]


def test_a_talking_prey_is_paid_for_hiding_and_never_moves():
    state, row = step([(0, 0), (0, 1), (0, 2), (4, 4)], [UP] * 4, time=19, enemy_comm=True)
    assert state.places[-1].tolist() == [4, 4]
    assert row.obs["cells"][-1] == 24
    np.testing.assert_allclose([*row.reward, row.score], [-0.05, -0.05, -0.05, 0.05, -0.05])
    assert row.terminated.all()
    assert step([(4, 4), (0, 1), (0, 2), (4, 4)], [UP] * 4, enemy_comm=True)[1].reward[-1] == 0


def test_options_shape_the_spec_or_are_refused():
    assert jaxrl.make_env("PredatorPrey-easy", no_stay=True).spec.action.n == 4
    with pytest.raises(BadInput, match="do not fit on 25 cells"):
        _ = jaxrl.make_env("PredatorPrey-easy", predators=25).spec


def test_the_picture_marks_the_talker_alone():
    env, state = jaxrl.make_env("PredatorPrey-easy"), Hunt(np.array([(i, i) for i in range(4)]), 0)
    silent, talking = env.render(state), env.render(state, {"talking": np.arange(3) == 1})
    changed = np.argwhere((silent != talking).any(-1)) * 5 // len(silent)
    assert np.unique(changed, axis=0).tolist() == [[1, 1]]
