import jax
import numpy as np

import jaxrl
from jaxrl.envs.tasks.t_maze import DOWN, LEFT, RIGHT, UP

ENV = jaxrl.make_env("TMaze")
KEYS = jax.random.split(jax.random.key(0), 2000)


@jax.jit
@jax.vmap
def play(key, actions):
    state, _ = ENV.reset(key, 1.0)
    return state, jax.lax.scan(lambda s, a: ENV.step(s, a, key, 1.0), state, actions)[1]


def played(actions):
    """The first states and all later rows, with the actions repeated for 200 steps."""
    return jax.device_get(play(KEYS, np.resize(np.resize(actions, 200), (len(KEYS), 200))))


def trip(turn):
    return [UP] * 9 + [turn] * 2


def test_one_arm_pays_for_the_whole_episode():
    starts, rows = played(trip(LEFT))
    left_pays = starts.paying_side < 0
    np.testing.assert_array_equal(rows.reward.sum(1), 18 * left_pays)
    assert abs(left_pays.mean() - 0.5) < 0.04
    _, rows = played(trip(LEFT) + trip(RIGHT) * 18)
    np.testing.assert_array_equal(rows.reward.sum(1), np.where(left_pays, 1, 17))


def test_the_limit_truncates():
    _, rows = played([UP])
    assert rows.last[:, -1].all() and not rows.last[:, :-1].any() and not rows.terminated.any()


def test_walls_block_and_only_the_reward_tells_the_arm():
    actions = [DOWN, LEFT, *[UP] * 10, DOWN, UP, RIGHT, DOWN, LEFT, LEFT, LEFT, UP]
    _, rows = played(actions)
    assert rows.obs.shape[2:] == ENV.spec.obs.shape == (19,)
    cells, previous = rows.obs[0, :20, :14].argmax(-1), rows.obs[0, :20, 14:18].argmax(-1)
    assert cells.tolist() == [0, 0, *range(1, 10), 9, 8, 9, 12, 12, 9, 11, 0, 1]
    assert previous.tolist() == actions
    assert (rows.obs[..., :-1] == rows.obs[0, :, :-1]).all()
    np.testing.assert_array_equal(rows.obs[..., -1], rows.reward)


def test_random_play_rarely_scores():
    _, rows = play(KEYS, np.random.default_rng(0).integers(4, size=(len(KEYS), 200)))
    assert abs(np.sum(rows.reward) / len(KEYS) - 0.36) < 0.05


def test_a_picture_shows_the_agent_and_the_paying_arm():
    start = jax.tree.map(lambda x: x[0], played([UP])[0])
    states = start, start._replace(height=3), start._replace(paying_side=-start.paying_side)
    pictures = [ENV.render(state) for state in states]
    assert pictures[0].dtype == np.uint8 and pictures[0].shape[2] == 3
    assert len({picture.tobytes() for picture in pictures}) == 3
