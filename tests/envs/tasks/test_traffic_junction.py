import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.roads import roads
from jaxrl.envs.tasks.traffic_junction import Traffic

KEY = jax.random.key(0)
EASY = jaxrl.make_env("TrafficJunction-easy")
GO, BRAKE = 0, 1
_step = jax.jit(lambda env, *inputs: env.step(*inputs, KEY, 1.0))


def traffic(*cars):
    """The easy level with cars given as (route, cells driven), each 2 steps old and braking."""
    alive = np.arange(5) < len(cars)
    route, driven = np.array([*cars] + [(0, 0)] * (5 - len(cars))).T
    return Traffic(alive, route, driven, 2 * alive, alive, False, 0)


def step(state, actions, add_rate=0.0, **options):
    return _step(EASY.replace(add_rate=add_rate, **options), state, np.resize(actions, 5))


@pytest.mark.parametrize(
    ("level", "steps", "figures"),
    [("easy", 20, {20: 0.28}), ("medium", 40, {40: 0.032}), ("hard", 80, {60: 0.16, 80: 0.074})],
)
def test_success_when_nobody_brakes(level, steps, figures):
    env, episodes = jaxrl.make_env(f"TrafficJunction-{level}", max_steps=steps), 1000

    def play(key):
        def advance(state, key):
            state, row = env.step(state, np.zeros(env.cars, int), key, 1.0)
            return state, (row.last, row.stats["success"])

        return jax.lax.scan(advance, env.reset(key, 1.0)[0], jax.random.split(key, steps))[1]

    last, successes = map(np.asarray, jax.jit(jax.vmap(play))(jax.random.split(KEY, episodes)))
    assert (last.argmax(1) == steps - 1).all()
    for limit, success in figures.items():
        error = np.sqrt(success * (1 - success) / episodes)
        assert successes[:, limit - 1].mean() == pytest.approx(success, abs=3 * error)


def test_routes_have_their_lengths_and_follow_the_roads():
    assert roads("easy").lengths.tolist() == [7, 7]
    assert roads("medium").lengths.tolist() == [14, 13, 15] * 4
    first, second = [18, 17, 27, 9, 19, 26, 20], [18, 25, 19, 17, 16, 26, 11]
    assert roads("hard").lengths[:14].tolist() == first + second
    for layout, count, cells in [("easy", 2, 14), ("medium", 12, 56), ("hard", 56, 144)]:
        ids, off_road, _, routes, lengths = roads(layout)
        assert (len(np.unique(routes, axis=0)), off_road) == (count, cells)
        assert (ids[routes[..., 0], routes[..., 1]] < off_road).all()
        np.testing.assert_array_equal(np.abs(np.diff(routes, axis=1)).sum((1, 2)), lengths - 1)
        assert np.isin(routes[:, -1], (0, len(ids) - 1)).any(-1).all()
    assert roads("medium").ids[6, 4:9].tolist() == [4, 5, 40, 41, 8]


@pytest.mark.parametrize(
    ("level", "rates"),
    [
        ("easy", [0.1, 0.1, 0.1, 0.2, 0.29, 0.3, 0.3]),
        ("medium", [0.05, 0.05, 0.05, 0.12, 0.19, 0.2, 0.2]),
        ("hard", [0.02, 0.02, 0.02, 0.03, 0.04, 0.05, 0.05]),
    ],
)
def test_the_curriculum_rises_in_hundredths_to_the_full_rate(level, rates):
    progress = np.array([0, 0.125, 0.14, 0.375, 0.62, 0.625, 1], np.float32)
    env = jaxrl.make_env(f"TrafficJunction-{level}")
    np.testing.assert_allclose(env.rate_at(progress), rates, rtol=1e-5)


def test_a_crash_costs_both_cars_and_spoils_the_episode():
    state, row = step(traffic((0, 2), (1, 2), (0, 0)), [GO, GO, BRAKE])
    np.testing.assert_allclose(row.reward, [-10.03, -10.03, -0.03, 0, 0], rtol=1e-6)
    assert row.obs["counts"].ravel().tolist() == [2, 2, 1, 0, 0]
    assert row.obs["car"].tolist() == [[0, 0], [0, 1], [1, 0], [0, 0], [0, 0]]
    assert row.obs["cells"].ravel().tolist() == [10, 10, 7, 15, 15]
    row = step(state, GO)[1]
    assert row.reward.min() > -1
    assert not row.stats["success"]


def test_a_car_sees_its_neighbours_but_not_the_dead():
    obs = step(traffic((0, 1), (0, 2)), BRAKE, vision=1)[1].obs
    assert obs["cells"][0].tolist() == [14, 7, 14, 14, 8, 14, 14, 9, 14]
    assert obs["counts"][0].tolist() == [0, 0, 0, 0, 1, 0, 0, 1, 0]


def test_leaving_frees_the_slot():
    row = step(traffic((0, 6), (1, 6)), [GO, BRAKE])[1]
    assert row.labels["completed"].tolist() == [True, False, False, False, False]
    assert row.alive.tolist() == [False, True, False, False, False]
    assert row.reward[0] == 0


@pytest.mark.parametrize("reset", [False, True])
def test_a_slot_is_reused_at_once_and_keeps_the_last_action_unless_reset(reset):
    full = traffic((1, 6), (0, 4), (0, 5), (1, 1), (1, 4))
    state, row = step(full, GO, add_rate=1.0, reset_slots=reset)
    assert row.alive.all()
    assert row.labels["completed"][0]
    assert (state.route[0], state.driven[0], state.age[0]) == (0, 0, 0)
    assert row.obs["car"][0, 0] == (not reset)


def test_the_picture_shows_living_cars_only():
    empty, talking = EASY.render(traffic()), {"talking": np.ones(5, bool)}
    changed = np.argwhere((EASY.render(traffic((1, 5)), talking) != empty).any(-1))
    assert np.unique(changed * 7 // len(empty), axis=0).tolist() == [[3, 5]]
    assert len(np.unique(empty[5:40, 5:40].reshape(-1, 3), axis=0)) == 1
